"""A model's output layer at some positions, and the ops that take it from there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import ops
from rlhf_ext._errors import ArgumentValueError


class Head(NamedTuple):
    """Either the operands of a fused layer, or the `logits` that the model made itself."""

    hidden: Any  # `[n, H]`. None if the model has no one output layer.
    logits: Tensor | None = None
    weight: Any = None
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    @property
    def size(self) -> int:
        """The number of ids."""
        return len(self.weight) if self.logits is None else self.logits.shape[-1]

    def first_ids(self, count: int | None, name: str) -> "Head":
        """The head of the model `name` with only its first `count` ids, if that is given."""
        if count is None or count == (size := self.size):
            return self
        if count > size:
            raise ArgumentValueError(f"vocab_size must be at most {name}'s {size}, got {count}")
        if self.logits is not None:
            return self._replace(logits=self.logits[..., :count])
        bias = None if self.bias is None else self.bias[:count]
        return self._replace(weight=self.weight[:count], bias=bias)

    def products(self) -> Tensor:
        """The logits before `scale` and `softcap`."""
        if self.logits is not None:
            return self.logits
        return torch.nn.functional.linear(self.hidden, self.weight, self.bias)

    def scaled_and_capped(self, products: Tensor) -> Tensor:
        """The logits that come of `products`."""
        logits = products if self.scale == 1 else self.scale * products
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()

    def logprobs(
        self, tokens: Tensor, temperature: float, with_entropy: bool, allow_sync: bool = False
    ) -> tuple[Tensor, ...]:
        """The log-probs of `tokens`, and if asked the entropy."""
        op: Any
        if self.logits is not None:
            op = ops.token_logprobs_and_entropy if with_entropy else ops.token_logprobs
            results = op(self.logits, tokens, temperature=temperature)
        else:
            op = ops.linear_logprobs_and_entropy if with_entropy else ops.linear_logprobs
            options = {"bias": self.bias, "scale": self.scale, "softcap": self.softcap}
            options |= {"float32_logits": True, "allow_sync": allow_sync}
            results = op(self.hidden, self.weight, tokens, temperature=temperature, **options)
        return results if with_entropy else (results,)

    def divergence(self, teacher: "Head", **options: Any) -> Tensor:
        """The divergence from `teacher`, with the `options` of `token_divergence`."""
        if (sizes := (self.size, teacher.size))[0] != sizes[1]:
            raise ArgumentValueError(
                "model and teacher must have the same vocabulary, but their heads have {} and {} "
                "ids. If they are only padded differently, pass vocab_size".format(*sizes)
            )
        options |= {"scale": self.scale, "teacher_scale": teacher.scale}
        options |= {"softcap": self.softcap, "teacher_softcap": teacher.softcap}
        if self.logits is None and teacher.logits is None:
            layers = self.hidden, self.weight, teacher.hidden, teacher.weight
            options |= {"bias": self.bias, "teacher_bias": teacher.bias, "float32_logits": True}
            return ops.linear_divergence(*layers, **options)
        return ops.token_divergence(self.products(), teacher.products(), **options)
