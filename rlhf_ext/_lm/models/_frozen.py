"""The frozen copy of a model that the KL is measured against."""

import copy
from typing import Any

from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._adapters import has_adapter


class FrozenCopy:
    """A model as it is now. Under LoRA it shares the original's frozen weights.

    That is the original with its adapter switched off, but it can also be handed out as a model,
    and it is right for an adapter that was trained before.

    Args:
        before_adapter: all of the original's weights are about to be frozen.
    """

    def __init__(self, original: Any, before_adapter: bool) -> None:
        self.shares = before_adapter or has_adapter(original)
        shared = {
            id(weight): weight
            for weight in original.parameters()
            if before_adapter or (self.shares and not weight.requires_grad)
        }
        self.model = copy.deepcopy(original, dict(shared)).eval()
        for weight in self.model.parameters():
            if id(weight) not in shared:
                weight.requires_grad_(False)

        self._links = []
        for theirs, own in zip(original.modules(), self.model.modules(), strict=True):
            if vars(own).get("forward", own) is vars(theirs).get("forward"):
                raise UserValueError(
                    f"the forward of {type(own).__name__} was replaced, as by torch.compile, so a "
                    "frozen copy would still run the weights that are trained: pass the plain model"
                )
            names = (name for name, w in own.named_parameters(recurse=False) if id(w) in shared)
            self._links += [(theirs, own, name) for name in names]

    def share(self) -> None:
        """Takes the original's shared weights again, after FSDP has swapped them."""
        for theirs, own, name in self._links:
            setattr(own, name, getattr(theirs, name))
