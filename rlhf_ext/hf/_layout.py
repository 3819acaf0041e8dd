"""The ways to give rows to a model: padded on the right, or as one row of a tree's nodes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.hf._attention import Keep, MaskMaker, TreeAttention, causal_only, masking
from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._blocks import Block, blocks_of
from rlhf_ext.hf._gathering import KEYWORD
from rlhf_ext.hf._model import Model
from rlhf_ext.hf._recurrence import TreeRecurrence, route_recurrences
from rlhf_ext.hf._tree import Tree

# The name depends on the model and the release of transformers. A model takes back the one it gave.
_CACHES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Layout:
    """The inputs of one forward pass, and where each token is among its flattened outputs."""

    inputs: dict[str, Any]
    index: Tensor  # `[B, T]`, on the host.
    maker: MaskMaker | None
    cache: dict[str, Any] | None = None  # The model's own, by its keyword. `run` updates it.

    @classmethod
    def padded(cls, model: Model, ids: Tensor) -> "Layout":
        """`ids` is -1 after each row's end. A causal model's results do not depend on that part."""
        index = torch.arange(ids.numel()).view_as(ids)
        return cls(_inputs(model, ids.clamp(min=0).contiguous()), index, causal_only)

    @classmethod
    def whole(cls, model: Model, ids: Tensor, attended: Tensor) -> "Layout":
        """The model's ordinary call on a batch that is padded on the right, with its mask."""
        mask = {"attention_mask": upload(attended.long(), model.device)}
        return cls(_inputs(model, ids) | mask, torch.arange(ids.numel()).view_as(ids), None)

    @classmethod
    def flat(
        cls,
        model: Model,
        ids: Tensor,
        tree: Tree,
        positions: Tensor | None,
        blocks: list[Block] | None = None,
        keep: Keep | None = None,
    ) -> "Layout":
        """Each node of `tree` once. By default, a row's positions count from 0.

        Only the probe gives `blocks`.
        """
        at = torch.arange(ids.shape[1]).expand_as(ids)
        inside = at < tree.ends[:, None]
        nodes = (tree.nodes[inside],)
        tokens, position_ids = (
            x.new_empty(tree.size).index_put_(nodes, x[inside])[None]
            for x in (ids, at if positions is None else positions)
        )
        inputs = _inputs(model, tokens) | {"position_ids": upload(position_ids, model.device)}
        if route_recurrences(model.parts):
            inputs[KEYWORD] = TreeRecurrence(tree, model.device, is_trial=blocks is not None)
        blocks = blocks or blocks_of(tree, model.device.type == "cpu")
        return cls(inputs, tree.nodes, TreeAttention(tree, blocks, model.can_fold_rows, keep))

    @classmethod
    def step(cls, model: Model, tokens: Tensor, positions: Tensor, maker: MaskMaker) -> "Layout":
        """One token for each row, whose earlier tokens are in a cache that `maker` attends to."""
        inputs = _inputs(model, tokens[:, None]) | {"position_ids": positions[:, None]}
        return cls(inputs, torch.arange(len(tokens))[:, None], maker)

    @classmethod
    def cached(
        cls,
        model: Model,
        ids: Tensor,
        seen: Tensor,
        positions: Tensor | None,
        cache: dict[str, Any] | None,
    ) -> "Layout":
        """`ids` after those in the model's own `cache`, if any. `seen` is the attention mask."""
        inputs = _inputs(model, ids) | {"attention_mask": seen, "use_cache": cache is not None}
        inputs |= {} if positions is None else {"position_ids": positions}
        return cls(inputs, torch.arange(ids.numel()).view_as(ids), None, cache)

    @property
    def has_attended(self) -> bool:
        """Whether a pass over a tree has reached our attention."""
        return isinstance(self.maker, TreeAttention) and self.maker.was_used

    @property
    def has_recurred(self) -> bool:
        """Whether it has reached one of our convolutions or scans."""
        return KEYWORD in self.inputs and self.inputs[KEYWORD].was_used

    def flattened(self, states: Tensor) -> Tensor:
        """Flattens a model's outputs to what `index` counts, less any soft prompt before them."""
        length = self.inputs["input_ids"].shape[1]
        return (states if states.shape[1] == length else states[:, -length:]).flatten(0, 1)

    def run(self, model: Model) -> Tensor:
        """Calls the model, and returns its logits, or without a head its last hidden states."""
        with masking(self.maker), model.running():
            output = model.module(**self.inputs, **self.cache or {})
        if self.cache is not None:
            self.cache.update({name: x for name, x in output.items() if name in _CACHES})
        return output.logits if hasattr(output, "logits") else output[0]


def _inputs(model: Model, ids: Tensor) -> dict[str, Any]:
    ids = upload(ids, model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    # They are for a mixture of experts' balancing loss, which would count tokens by the mask.
    routes = getattr(model.config, "output_router_logits", False)
    return inputs | ({"output_router_logits": False} if routes else {})
