"""Runs a model for the logits of the next tokens."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import ops
from rlhf_ext.hf._head import Head
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import Model
from rlhf_ext.hf._passes import one_pass
from rlhf_ext.hf._path import Path


class Prediction(NamedTuple):
    """A model's logits at some positions, and its output layer's inputs there."""

    logits: Tensor
    hidden: Any  # None if the model has no one output layer.

    def of_rows(self, rows: Tensor) -> "Prediction":
        return Prediction._make(x if x is None else x[rows.to(x.device)] for x in self)


class Runner:
    """Runs a model's forward passes. A fused head's logits are those that `hf.logprobs` scores.

    Args:
        in_step: each pass gathers weights from all ranks, so they must all make as many passes.
    """

    def __init__(self, model: Model, path: Path, in_step: bool = False) -> None:
        self.model, self.path, self.in_step = model, path, in_step
        self._products: Callable[[Tensor], Tensor] | None = None

    def __call__(self, layout: Layout, positions: Tensor) -> Prediction:
        """The prediction at these `positions` of the flattened layout, given on the device."""
        if self.in_step:
            self.model.most_over_ranks(1)
        return self._run(layout, positions)

    def _run(self, layout: Layout, positions: Tensor) -> Prediction:
        logits, *hidden = one_pass(self.model, self.path, layout, positions, self._logits, True)
        return Prediction(logits, hidden[0] if hidden else None)

    def _logits(self, head: Head) -> list[Tensor]:
        if head.logits is not None:
            return [head.logits] if head.hidden is None else [head.logits, head.hidden]
        if self._products is None or self.in_step:
            self._products = ops.logits_function(head.weight, head.bias, head.softcap)
        return [head.scaled_and_capped(self._products(head.hidden)), head.hidden]

    @contextlib.contextmanager
    def until_all_ranks_end(self) -> Iterator[None]:
        """After the block, makes an idle pass for each that another rank still makes."""
        yield
        while self.in_step and self.model.most_over_ranks(0):
            idle = Layout.padded(self.model, torch.zeros(1, 1, dtype=torch.long))
            self._run(idle, torch.zeros(1, dtype=torch.long, device=self.model.device))
