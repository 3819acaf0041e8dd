"""The losses of TRL's distillation trainers, under its signatures."""

from typing import Any

from torch import Tensor

from rlhf_ext import token_divergence
from rlhf_ext.integrations._serving import (
    require,
    require_lasting,
    require_ordinary,
    require_plain,
    require_wide,
)
from rlhf_ext.integrations._trl.layer import unpadded
from rlhf_ext.ops import divergence_and_entropy


def _kind(beta: float) -> dict[str, Any]:
    kind = "forward_kl" if beta == 0 else "reverse_kl" if beta == 1 else "jsd"
    return {"kind": kind, "beta": beta}


def _beside(loss: Tensor, count: Tensor | int) -> Tensor | int:
    return count.to(loss.device) if isinstance(count, Tensor) else count


def chunked_divergence_loss(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`DistillationTrainer`'s loss, the sum of the student's entropies, and the tokens' number."""
    weights = student_lm_head_weight, teacher_lm_head_weight
    require_ordinary(student_hidden_states, teacher_hidden_states, *weights)
    require_lasting(*weights)
    weight, bias = unpadded(student_lm_head_weight, student_lm_head_bias, vocab_size)
    teacher_weight, teacher_bias = unpadded(
        teacher_lm_head_weight, teacher_lm_head_bias, vocab_size
    )
    divergences, entropies = divergence_and_entropy(
        student_hidden_states,
        weight,
        teacher_hidden_states.detach(),
        teacher_weight,
        completion_mask,
        bias=bias,
        teacher_bias=teacher_bias,
        **_kind(beta),
        temperature=temperature,
        scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
        float32_logits=True,
        allow_sync=True,
    )
    total, count = divergences.float().sum(), completion_mask.count_nonzero()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return total / _beside(total, divisor), entropies.float().sum(), count


def gkd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """`GKDTrainer.generalized_jsd_loss`, from one or two reads of the logits."""
    require_plain(student_logits, teacher_logits, labels)
    for logits in (student_logits, teacher_logits):
        require_wide(logits)
    summed = num_items_in_batch is not None or reduction in ("batchmean", "sum")
    require(summed, "the reduction is neither batchmean nor sum")
    mask = None if labels is None else labels != -100
    pair = student_logits, teacher_logits
    total = token_divergence(*pair, mask, temperature=temperature, **_kind(beta)).sum()
    if num_items_in_batch is not None:
        return total / _beside(total, num_items_in_batch)
    if reduction == "sum":
        return total
    return total / (max(len(student_logits), 1) if mask is None else mask.sum().clamp(min=1))


def gold_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    logits_are_probs: bool = False,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """`GOLDTrainer.generalized_jsd_loss`."""
    require(not logits_are_probs, "it is given probabilities")
    given = student_logits, teacher_logits, labels, beta, temperature, reduction
    return gkd_loss(*given, num_items_in_batch)


def iw_opd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    top_k: int = 0,
    add_tail: bool = True,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """`IWOPDTrainer.generalized_jsd_loss`."""
    require(not 0 < top_k < student_logits.shape[-1], "it is over the top k ids")
    given = student_logits, teacher_logits, labels, beta, temperature, reduction
    return gkd_loss(*given, num_items_in_batch)
