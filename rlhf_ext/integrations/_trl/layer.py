"""The fused output layer of TRL 1.16 and later, by `linear_logprobs`."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext import linear_logprobs, linear_logprobs_and_entropy
from rlhf_ext.integrations._serving import require, require_lasting, require_ordinary

NOT_OFFERED = ("log_sum_sq_probs", "mean_logits", "is_top1")


def output_layer(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = ("entropy", *NOT_OFFERED),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns the log-probs, the entropy, a None for each of `NOT_OFFERED`, and the scores."""
    others = [name for name in outputs if name not in ("log_probs", "entropy")]
    require(not others, f"the trainer also asks for {', '.join(others)}")
    require_ordinary(hidden, weight, bias, targets, support_ids, score_ids)
    require_lasting(weight)
    weight, bias = unpadded(weight, bias, vocab_size)
    options: dict[str, Any] = {"temperature": temperature, "scale": logit_scale, "bias": bias}
    options |= {"softcap": final_logit_softcapping, "allow_sync": True}

    def logprobs_of(ids: Tensor, support: Tensor | None) -> Tensor:
        return linear_logprobs(hidden, weight, ids, support=support, **options)

    together = score_ids is not None and support_ids is None
    ids = _after(targets, score_ids) if together else targets
    entropy = scores = None
    if "entropy" in outputs:
        logprobs, entropy = linear_logprobs_and_entropy(
            hidden, weight, ids, support=support_ids, **options
        )
    else:
        logprobs = logprobs_of(ids, support=support_ids)
    if together:
        logprobs, scores = logprobs[:, 0], logprobs[:, 1:]
    elif score_ids is not None and support_ids is not None:
        # TRL normalises scores over the support alone, and the op over its own ids too. So take
        # each one's distance from a member of the support, and add that member's log-prob.
        member = support_ids.amax(-1)
        near = logprobs_of(_after(member, score_ids), support=member[:, None])
        scores = near[:, 1:] - near[:, :1] + logprobs_of(member[:, None], support=support_ids)
        scores = scores.masked_fill(score_ids < 0, 0)
    results = (logprobs, entropy, *[None] * len(NOT_OFFERED), scores)
    return tuple(x if x is None else x.float().contiguous() for x in results)


def unpadded(
    weight: Tensor, bias: Tensor | None, vocab_size: int | None
) -> tuple[Tensor, Tensor | None]:
    """The first `vocab_size` rows of an output layer that is padded beyond its vocabulary."""
    if vocab_size is None or vocab_size == len(weight):
        return weight, bias
    require(0 < vocab_size < len(weight), "vocab_size is outside the output layer")
    return weight[:vocab_size], None if bias is None else bias[:vocab_size]


def _after(first: Tensor, ids: Any) -> Tensor:
    return torch.cat([first[:, None], ids], -1)
