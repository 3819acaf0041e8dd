"""Divergences between a student's and a teacher's logits. A KL reads them once, and a JSD twice."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import Batch, number, option, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError
from rlhf_ext.ops._rows import gathered
from rlhf_ext.ops.losses import check_not_swapped, check_reduction, run_loss, unchanged_terms
from rlhf_ext.ops.vocabulary import _plain, _shards
from rlhf_ext.ops.vocabulary._formula import Gradients, Partial, over_logits
from rlhf_ext.ops.vocabulary._shards import Shard, is_dtensor
from rlhf_ext.ops.vocabulary._targets import check_factor, check_positions, check_softmax

# The kernels take an index into this, so the order matters.
KINDS = ("reverse_kl", "forward_kl", "jsd")
_REVERSE_KL, _JSD = KINDS.index("reverse_kl"), KINDS.index("jsd")
_SAVED_PER_ROW = 9  # The float64s of Kl::Saved in csrc/math/kl.h.


def token_divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    mask: Tensor | None = None,
    *,
    kind: str = "reverse_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    teacher_scale: float = 1.0,
    teacher_softcap: float | None = None,
) -> Tensor:
    """The divergence between the student's distribution P and the teacher's Q at each position.

    Args:
        logits: `[..., V]`, the student's. Only these get a gradient.
        teacher_logits: `[..., V]`. Both may be DTensors that are sharded alike on their last axis.
        mask: `[...]`. A masked position's logits are not read, and its result is 0.
        kind: "reverse_kl" is KL(P || Q), and "forward_kl" is KL(Q || P). "jsd" is the generalised
            Jensen-Shannon divergence of Agarwal et al. 2024: with `M = (1 - beta) P + beta Q`,
            `beta KL(Q || M) + (1 - beta) KL(P || M)`. A term of probability 0 adds 0.
        beta: for "jsd", above 0 and below 1.
        temperature: of both distributions. The result is not multiplied by its square.
        scale, softcap: the student's, as in `token_logprobs`.
        teacher_scale, teacher_softcap: the teacher's.

    Returns:
        The divergences, shaped `[...]`.
    """
    options = check_divergence(
        kind, beta, temperature, (scale, softcap), (teacher_scale, teacher_softcap)
    )
    _, logits, formula, shard = _check_pair(logits, "teacher_logits", teacher_logits, mask, options)
    return over_logits(formula, logits, shard, serves(logits))[0]


def exact_kl(
    logits: Tensor,
    ref_logits: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """The exact KL(softmax(logits) || softmax(ref_logits)) at each position, then reduced.

    Args:
        logits: `[..., V]`, the policy's. Only these get a gradient.
        ref_logits: `[..., V]`, the reference model's. Both may be DTensors that are sharded alike
            on their last axis.
        mask: `[...]`. A masked position's logits are not read.
        temperature, scale, softcap: as in `token_logprobs`, for both sets of logits.
        reduction, normalizer: as in `masked_reduce`; the last axis of `[...]` is the sequence.
    """
    softmax = check_softmax(temperature, scale, softcap)
    options = (_REVERSE_KL, 0.0, *softmax, *softmax)
    batch, logits, formula, shard = _check_pair(logits, "ref_logits", ref_logits, mask, options)
    row_mask = formula.mask if mask is None or mask.dim() else formula.mask[None]
    reducing = check_reduction(batch, row_mask, None, reduction, normalizer)
    (kl,) = over_logits(formula, logits, shard, compiled := serves(logits))
    if reduction == "none":
        return kl
    return run_loss(unchanged_terms, compiled, kl if kl.dim() else kl[None], (), (), reducing)


def check_divergence(
    kind: str, beta: float, temperature: float, student: Any, teacher: Any
) -> tuple[Any, ...]:
    """Checks the options, with each side's `(scale, softcap)`. Returns a `Divergence`'s numbers."""
    index, beta = option("kind", kind, KINDS), number("beta", beta, 0, 1)
    if index == _JSD and not 0 < beta < 1:
        raise ArgumentValueError(
            f'beta must be above 0 and below 1 for kind="jsd", got {beta}; where TRL has a beta '
            'of 0 pass kind="forward_kl", and for 1 kind="reverse_kl"'
        )
    student, teacher = (
        check_softmax(temperature, *student),
        check_softmax(temperature, teacher[0], teacher[1], "teacher_"),
    )
    check_factor("teacher_scale / scale", teacher[0] / student[0])
    return index, beta, *student, *teacher


def _check_pair(
    logits: Any, name: str, other: Any, mask: Any, options: tuple[Any, ...]
) -> tuple[Batch, Tensor, Any, Shard | None]:
    """Returns the batch, this rank's logits, the formula and the shard. `name` is `other`'s."""
    sharding = None, None
    if is_dtensor(logits) or is_dtensor(other):
        if not _shards.are_alike(logits, other):
            raise ArgumentTypeError(
                f"logits and {name} must be plain tensors, or DTensors of one shape that are "
                "sharded alike"
            )
        other, _ = _shards.unsharded(name, other, other.dim() - 1, sharding)
        logits, sharding = _shards.unsharded("logits", logits, logits.dim() - 1, sharding)
        mask = _shards.replicated("mask", mask)
    batch = check_positions("logits", logits, mask)
    batch.per_token(name, other)
    check_not_swapped("logits", logits, name, other)
    shard = _shards.check_shard(*sharding, batch.shape[-1])
    return batch, logits, Divergence(other, mask, None, *options), shard


class Divergence(NamedTuple):
    """The formula of a divergence. `TiledFormula` describes its methods.

    Its state is each position's sums. A JSD needs both sides' normalizers first, and has them from
    a pass that computes the reverse KL.
    """

    teacher_logits: Any  # For the same ids as the logits. The output layer sets them tile by tile.
    mask: Tensor | None
    first_pass: Tensor | None  # That pass's state.
    kind: int
    beta: float
    scale: float
    tanh_scale: float
    teacher_scale: float
    teacher_tanh_scale: float

    def _arguments(self, logits: Tensor) -> tuple[Any, ...]:
        teacher_logits, mask, first_pass, kind, *numbers = self
        return logits, teacher_logits, mask, first_pass, int(kind), *numbers

    def _for(self, teacher_logits: Any, mask: Any, first_pass: Any = None) -> "Divergence":
        numbers: Any = tuple(self)[3:]
        return type(self)(teacher_logits, mask, first_pass, *numbers)

    def against(self, teacher_logits: Tensor) -> "Divergence":
        return self._for(teacher_logits, self.mask, self.first_pass)

    def reads_twice(self) -> bool:
        return self.kind == _JSD

    def after(self, first: Partial) -> "Divergence":
        return self._for(self.teacher_logits, self.mask, first.state[0])

    def forward(
        self, logits: Tensor, start: int | None = None, earlier: Partial | None = None
    ) -> Partial:
        sums = None if earlier is None else earlier.state[0]
        result, sums = _backend.ops.divergence(*self._arguments(logits), sums)
        return Partial((result,), (sums,))

    def finished(self, own: Partial, axes: int, shard: Shard | None, size: int) -> Partial:
        if shard is None:
            return own
        nothing = own.results[0].new_empty(*own.results[0].shape, 0)
        every = Partial((), (gathered(own.state[0], shard.group),))
        return self.against(nothing).forward(nothing, 0, every)

    def backward(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        return _backend.ops.divergence_backward(*self._arguments(logits), state[0], grads[0])

    def backward_(
        self, logits: Tensor, start: int | None, state: Sequence[Tensor], grads: Gradients
    ) -> Tensor:
        _backend.ops.divergence_backward_(*self._arguments(logits), state[0], grads[0])
        return logits

    def plain(self, logits: Tensor, shard: Shard | None) -> tuple[Tensor, ...]:
        teacher, mask = self.teacher_logits.detach(), self.mask
        log_p = _plain.log_probs(logits, mask, self.scale, self.tanh_scale, shard)
        log_q = _plain.log_probs(teacher, mask, self.teacher_scale, self.teacher_tanh_scale, shard)
        if self.kind == _JSD:
            own = _plain.jsd(log_p, log_q, self.beta)
        else:
            own = _plain.kl(log_p, log_q) if self.kind == _REVERSE_KL else _plain.kl(log_q, log_p)
        total = _plain.select(_shards.summed(own, shard), mask)
        # Rounding may dip below 0. Only the value is clamped, so the derivatives are unchanged.
        return ((total - total.detach().clamp(max=0)).to(result_dtype(logits, teacher)),)

    def empty(self, like: Tensor) -> Partial:
        result, sums = _empty_outputs(like, like)
        return Partial((result,), (sums,))

    def flattened(self, like: Tensor) -> "Divergence":
        count = math.prod(like.shape[:-1])
        return self._for(None, None if self.mask is None else self.mask.reshape(count).bool())

    def at(self, index: slice | Tensor, mask: Tensor | None) -> "Divergence":
        return self._for(None, mask)

    def active(self, grads: Any) -> Tensor:
        return grads[0].bool() if self.mask is None else grads[0].bool() & self.mask.bool()

    def is_scalar(self, axes: int) -> bool:
        return True


@_backend.fake("divergence")
def _empty_outputs(logits: Tensor, teacher_logits: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    positions = logits.shape[:-1]
    saved = logits.new_empty((math.prod(positions), _SAVED_PER_ROW), dtype=torch.float64)
    return logits.new_empty(positions, dtype=result_dtype(logits, teacher_logits)), saved


@_backend.fake("divergence_backward")
def _(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty(logits.shape)


@_backend.fake("divergence_backward_")
def _(*arguments: object) -> None:
    return None
