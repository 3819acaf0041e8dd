"""What is timed: an op, a shape and dtypes, and seeded random inputs for them."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import ops

OVER_BUFFERS = ("rollout_gae", "vtrace", "reverse_scan")  # Timed with time as the first axis.
SCANS = ("gae", "lambda_returns", "discounted_returns", *OVER_BUFFERS)
TARGETS = ("whiten", "kl_rewards", "importance_weights", "group_advantages")
LOSSES = tuple(
    sorted({*ops.LOSSES} & {*ops.__all__}, key=lambda name: (name == "masked_reduce", name))
)
_SCORING = ("token_logprobs", "token_logprobs_and_entropy", "exact_kl", "token_divergence")
OVER_LOGITS = (*_SCORING, "sample_tokens")
LINEAR = ("linear_logprobs", "linear_logprobs_and_entropy", "linear_divergence")
OPS = (*SCANS, *TARGETS, *LOSSES, *OVER_LOGITS, *LINEAR)
DIFFERENTIABLE = ("reverse_scan", *LOSSES, *_SCORING, *LINEAR)
DTYPES = ("float32", "bfloat16", "float16", "float64")
MASK_DTYPES = ("bool", "int64", "float32")

Results = tuple[Tensor, ...]


@dataclasses.dataclass(frozen=True)
class Workload:
    """One case to time: an op, a shape, dtypes and options."""

    op: str
    # Rows x tokens; steps x environments; groups x their size; positions x vocabulary;
    # positions x width x vocabulary.
    shape: tuple[int, ...]
    backward: bool = False
    dtype: str = "float32"
    mask_dtype: str = "bool"
    holes: bool = False  # A tenth of the tokens are masked at random, besides the padding.
    lam: float = 0.95

    def __str__(self) -> str:
        parts = [self.op, " x ".join(f"{size:,}" for size in self.shape), self.dtype]
        parts += [f"{self.mask_dtype} mask"] * (self.mask_dtype != "bool")
        parts += [f"lam {self.lam:g}"] * (self.lam != Workload.lam)
        parts += ["holes"] * self.holes + ["with backward"] * self.backward
        return ", ".join(parts)


class Inputs:
    """A workload's arguments, in the order and under the names that its op takes."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self._generator = torch.Generator(device).manual_seed(0)
        over_vocabulary = workload.op in (*OVER_LOGITS, *LINEAR)
        self.args = self._over_vocabulary() if over_vocabulary else self._per_token()
        options: dict[str, dict[str, Any]] = {
            "gae": {"gamma": 1.0, "lam": workload.lam},
            "lambda_returns": {"gamma": 1.0, "lam": workload.lam},
            "discounted_returns": {"gamma": 0.99},
            "rollout_gae": {"dim": 0, "gamma": 0.99, "lam": workload.lam},
            "vtrace": {"dim": 0, "gamma": 0.99},
            "reverse_scan": {"dim": 0},
            "group_advantages": {"groups": workload.shape[1]},
            "kl_rewards": {"beta": 0.1},
            "importance_weights": {"max_ratio": 2.0},
            "gspo_loss": {"clip": 0.004},
            "cispo_loss": {"max_ratio": 1.28},
        }
        self.options = options.get(workload.op, {})
        trained = self.args[: workload.backward * (1 + (workload.op in (*LINEAR, "reverse_scan")))]
        self.trained = [x.requires_grad_() for x in trained]
        # The gradient of each result, where those are not scalars.
        dtype = torch.promote_types(self.args[0].dtype, torch.float32)
        count = (over_vocabulary and workload.op != "exact_kl") + workload.op.endswith("entropy")
        self.upstream = [self._normal(workload.shape[:1]).to(dtype) for _ in range(count)]
        if workload.op == "reverse_scan":
            self.upstream = [self._normal(workload.shape).to(dtype)]

    def run(self, function: Callable[..., Any]) -> Results:
        """Calls a function with the op's signature. Returns its results, then any gradients."""
        return self.finish(function(*self.args, **self.options))

    def finish(self, returned: Any) -> Results:
        results = returned if isinstance(returned, tuple) else (returned,)
        if isinstance(results[-1], dict):
            results = results[:-1]
        if not self.trained:
            return results
        gradients = torch.autograd.grad(results, self.trained, self.upstream or None)
        return *results, *gradients

    def _normal(self, shape: tuple[int, ...], spread: float = 1) -> Tensor:
        x = torch.empty(shape, dtype=getattr(torch, self.workload.dtype), device=self.device)
        return x.normal_(0, spread, generator=self._generator)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def _flags(self, flags: Tensor) -> Tensor:
        return flags.to(getattr(torch, self.workload.mask_dtype))

    def _per_token(self) -> Results:
        op, shape = self.workload.op, self.workload.shape
        # On a grid, so that no token is within rounding of a clip's edge, where the gradient jumps.
        a, b, c = (self._normal(shape, 300).round_().div_(1024) for _ in range(3))
        if op in OVER_BUFFERS:
            ended = self._uniform(*shape)
            if op == "reverse_scan":
                return a, (0.95 * (ended > 0.01)).to(a.dtype)
            log_ratios = [self._normal(shape, 0.3)] if op == "vtrace" else []
            return a, b, c, *log_ratios, self._flags(ended < 0.01), self._flags(ended > 0.99)
        if op == "group_advantages":
            return (a.flatten(),)
        if op == "dppo_loss":  # It compares probabilities, so these must be below 0.
            a, b = (-x.abs() for x in (a, b))
        # Padded on the right, to between half and all of the row.
        lengths = (1 + self._uniform(shape[0], 1)) * shape[1] / 2
        keep = torch.arange(shape[1], device=self.device) < lengths
        if self.workload.holes:
            keep &= self._uniform(*shape) > 0.1
        if op == "kl_rewards":
            return self._normal(shape[:1]), a, b, self._flags(keep)
        count = list(inspect.signature(getattr(ops, op)).parameters).index("mask")
        return *(a, b, c)[:count], self._flags(keep)

    def _over_vocabulary(self) -> Results:
        positions, *width, vocabulary = self.workload.shape
        tokens = (self._uniform(positions) * vocabulary).long().clamp_(max=vocabulary - 1)
        # Nothing is masked: rlhf_ext would not read those logits, which would flatter it.
        mask = self._flags(torch.ones(positions, device=self.device))
        if width:

            def layer() -> Results:
                weight = self._normal((vocabulary, *width), 3 / width[0] ** 0.5)
                return self._normal((positions, *width)), weight

            return (
                *layer(),
                *(layer() if self.workload.op == "linear_divergence" else [tokens]),
                mask,
            )
        logits = self._normal((positions, vocabulary), 3)
        if self.workload.op in ("exact_kl", "token_divergence"):
            return logits, self._normal(logits.shape).add_(logits), mask
        if self.workload.op == "sample_tokens":
            return logits, torch.stack([_amid_the_likeliest(row) for row in logits])
        return logits, tokens, mask


def _amid_the_likeliest(logits: Tensor) -> Tensor:
    """A uniform that draws the likeliest token however a contender rounds."""
    chances = logits.double().softmax(0)
    return (chances.cumsum(0) - chances / 2)[chances.argmax()]
