"""Divergences between two models from their hidden states, without holding all their logits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext._arguments import Batch
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops.losses import check_not_swapped
from rlhf_ext.ops.output_layer._call import Call, Layer, check_call, check_layer, local_inputs
from rlhf_ext.ops.output_layer._run import run
from rlhf_ext.ops.output_layer._traced import register
from rlhf_ext.ops.vocabulary import (
    Divergence,
    LogProbs,
    Partial,
    Shard,
    check_divergence,
    check_positions,
    is_dtensor,
    replicated,
)


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    kind: str = "reverse_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    teacher_scale: float = 1.0,
    teacher_softcap: float | None = None,
    float32_logits: bool = False,
    allow_sync: bool = False,
    keep_bytes: int | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> Tensor:
    """`token_divergence` of two output layers, a tile of each one's logits at a time.

    Only the student gets gradients: `hidden`, `weight` and `bias`. Each layer multiplies in a
    dtype of its own, as in `linear_logprobs`.

    Args:
        hidden, weight, bias: the student's, as in `linear_logprobs`.
        teacher_hidden, teacher_weight, teacher_bias: the teacher's, for the same positions and the
            same vocabulary. Its width may differ.
        mask, kind, beta, temperature, scale, softcap, teacher_scale, teacher_softcap: as in
            `token_divergence`.
        float32_logits, allow_sync, keep_bytes, process_group, vocab_start: as in `linear_logprobs`.
            The two weights are sharded alike.

    Returns:
        `[...]`, a number for each position.
    """
    softmaxes = temperature, (scale, softcap), (teacher_scale, teacher_softcap)
    formula = Divergence(None, mask, None, *check_divergence(kind, beta, *softmaxes))
    layers = (hidden, weight, bias), (teacher_hidden, teacher_weight, teacher_bias)
    sharding = process_group, vocab_start
    return _run(*layers, formula, float32_logits, allow_sync, keep_bytes, sharding)[0]


def divergence_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    kind: str,
    beta: float,
    temperature: float,
    scale: float,
    teacher_scale: float,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    float32_logits: bool = False,
    allow_sync: bool = False,
    keep_bytes: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_divergence` of plain tensors, and the student's entropy, which trainers log.

    The entropy has no gradient.
    """
    softmaxes = temperature, (scale, softcap), (teacher_scale, teacher_softcap)
    formula = _WithEntropy(None, mask, None, *check_divergence(kind, beta, *softmaxes))
    layers = (hidden, weight, bias), (teacher_hidden, teacher_weight, teacher_bias)
    divergence, entropy = _run(*layers, formula, float32_logits, allow_sync, keep_bytes)
    return divergence, entropy.detach()


class _WithEntropy(Divergence):
    """A divergence whose last pass also gives each tile to the kernel of the entropy."""

    __slots__ = ()

    def _entropy(self, like: Tensor) -> LogProbs:
        no_tokens = like.new_empty(*like.shape[:-1], 0, dtype=torch.int64)
        return LogProbs(no_tokens, None, self.mask, self.scale, self.tanh_scale, True)

    def forward(
        self, logits: Tensor, start: int | None = None, earlier: Partial | None = None
    ) -> Partial:
        own = super().forward(logits, start, earlier)
        if self.reads_twice() and self.first_pass is None:
            return own
        earlier = earlier and Partial((), earlier.state[1:])
        return _joined(own, self._entropy(logits).forward(logits, start, earlier))

    def plain(self, logits: Tensor, shard: Shard | None) -> tuple[Tensor, ...]:
        return *super().plain(logits, shard), self._entropy(logits).plain(logits, shard)[1]

    def empty(self, like: Tensor) -> Partial:
        return _joined(super().empty(like), self._entropy(like).empty(like))


register(Divergence, _WithEntropy)


def _joined(divergence: Partial, entropy: Partial) -> Partial:
    return Partial((*divergence.results, entropy.results[1]), (*divergence.state, *entropy.state))


def _run(
    student: Sequence[Any],
    teacher: Sequence[Any],
    formula: Divergence,
    float32_logits: bool,
    allow_sync: bool,
    keep_bytes: int | None,
    sharding: tuple[Any, Any] = (None, None),
) -> Any:
    if any(map(is_dtensor, (*student, *teacher))):
        teachers = sharding
        if any(map(is_dtensor, student)):
            student, sharding = local_inputs(student, sharding)
        if any(map(is_dtensor, teacher)):
            teacher, teachers = local_inputs(teacher, teachers, "teacher_")
        if sharding != teachers:
            raise ArgumentValueError("weight and teacher_weight must be sharded alike")
        formula = formula.at(slice(None), replicated("mask", formula.mask))
    batch = check_positions("hidden", student[0], formula.mask)
    layer = check_layer(batch, student, float32_logits)
    call = check_call(layer, formula, sharding, allow_sync, keep_bytes)
    call = call._replace(teacher=_check_teacher(batch, call, teacher, float32_logits))
    return run(call, serves(layer.hidden))


def _check_teacher(batch: Batch, call: Call, given: Any, float32_logits: bool) -> Layer:
    hidden = batch.beside("teacher_hidden", given[0])
    if not hidden.dim() or tuple(hidden.shape[:-1]) != batch.row_shape:
        raise ArgumentValueError(
            f"teacher_hidden must have the positions of hidden, shape {list(batch.row_shape)} and "
            f"one more axis, got {list(hidden.shape)}"
        )
    own = check_positions("teacher_hidden", hidden, None)
    teacher = check_layer(own, given, float32_logits, "teacher_")
    sizes = call.layer.weight.shape[0], teacher.weight.shape[0]
    if sizes[0] != sizes[1]:
        raise ArgumentValueError(
            f"teacher_weight must have the vocabulary of weight, {sizes[0]} rows, got {sizes[1]}; "
            "if one is only padded beyond the tokenizer's ids, slice it"
        )
    if not call.layer.is_trained():
        check_not_swapped("hidden", call.layer.hidden, "teacher_hidden", hidden)
    _, weight, bias, *dtypes = teacher
    return Layer(hidden.detach(), weight.detach(), None if bias is None else bias.detach(), *dtypes)
