"""Adam, in PyTorch's form or TensorFlow's, that takes no step on a bad gradient."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rlhf_ext._errors import NotFiniteError
from rlhf_ext._runs._ranks import Ranks
from rlhf_ext._runs._sharding import laid_out_as, whole

_EPS = 1e-5
_BETAS = (0.9, 0.999)
MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Adam:
    """Adam on whole or sharded weights, with optional clipping by norm and decoupled decay."""

    def __init__(
        self,
        module: nn.Module,
        form: str,
        max_norm: float | None,
        ranks: Ranks,
        weight_decay: float = 0.0,
    ) -> None:
        self.weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
        self.steps = 0
        self._form, self._max_norm, self.ranks = form, max_norm, ranks
        self._inner = torch.optim.AdamW(
            self.weights.values(), betas=_BETAS, weight_decay=weight_decay, fused=True
        )

    def step(self, learning_rate: float) -> float:
        """Takes one optimiser step. Returns the norm of the gradient, before any clipping."""
        weights = list(self.weights.values())
        norm = whole(nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None]))
        if not norm.isfinite():
            raise NotFiniteError(f"the gradient is not finite: its norm is {norm.item()}")
        if self._max_norm is not None:
            nn.utils.clip_grads_with_norm_(weights, self._max_norm, norm)
        self.steps += 1
        # TensorFlow adds eps before it corrects the second moment's bias, which damps early steps.
        correction = math.sqrt(1 - _BETAS[1] ** self.steps) if self._form == "tensorflow" else 1
        self._inner.param_groups[0].update(lr=learning_rate, eps=_EPS / correction)
        with self.ranks.together():  # The first step allocates the moments.
            self._inner.step()
        self.reset()
        return norm.item()

    def reset(self) -> None:
        """Drops the gradients, and the old weights that an enclosing autocast would go on using."""
        self._inner.zero_grad()
        torch.clear_autocast_cache()

    def moments(self, name: str) -> Mapping[str, Tensor]:
        """Adam's state for the weight `name`. It is empty until the weight has had a gradient."""
        return self._inner.state.get(self.weights[name], {})

    def set_moments(self, name: str, moments: Mapping[str, Tensor]) -> None:
        weight = self.weights[name]
        self._inner.state[weight] = {
            key: held.to(weight.device, copy=True) if key == "step" else laid_out_as(weight, held)
            for key, held in moments.items()
        }
