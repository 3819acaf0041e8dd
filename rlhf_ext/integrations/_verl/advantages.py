"""verl's advantages, and its weights for a sampler that is off policy."""

import sys
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from rlhf_ext.integrations._probes import verl as cases
from rlhf_ext.integrations._responses import looped_gae, row_sums
from rlhf_ext.integrations._serving import (
    require,
    require_flags,
    require_plain,
    require_wide,
)
from rlhf_ext.integrations._verl.theirs import ALGORITHMS, CORRECTION, HOST


@HOST.replaces(f"{ALGORITHMS}:compute_gae_advantage_return", cases.gae, masked_by="response_mask")
def compute_gae_advantage_return(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Computes GAE. Returns the whitened advantages, and the returns."""
    with torch.no_grad():
        require_plain(token_level_rewards, values, response_mask)
    require_flags(response_mask)
    require(response_mask.dtype != torch.float64, "the mask is float64")
    keep = response_mask.bool()
    require(keep.count_nonzero() > 1, "fewer than two tokens are unmasked")
    if response_mask.dtype == torch.float32 and values.element_size() == 2:
        values = values.float()  # verl's product with such a mask widens them.
    advantages, returns = looped_gae(token_level_rewards, values, keep, gamma, lam)
    return rlhf_ext.whiten(advantages, keep), returns


def _by_group(
    rewards: Tensor, mask: Tensor, index: Any, alone: float, **options: Any
) -> tuple[Tensor, Tensor]:
    """Spreads `group_advantages` over the tokens. A group of one gets `alone` times its score."""
    require_plain(mask, rewards)
    require_wide(rewards)
    # verl would take each tensor of an index for a group of its own.
    listed = not torch.is_tensor(index) and rewards.dim() == 2 and len(index) == len(rewards)
    require(listed, "the index is not an array with an id for each row")
    numbers: dict[Any, int] = {}
    listed_ids = [numbers.setdefault(uid, len(numbers)) for uid in index]
    ids, scores = torch.tensor(listed_ids, dtype=torch.long), rewards.sum(-1)
    is_alone = (ids.bincount()[ids] == 1).to(scores.device)
    advantages = rlhf_ext.group_advantages(scores, ids.to(scores.device), **options)
    spread = torch.where(is_alone, alone * scores, advantages).unsqueeze(-1) * mask
    return spread, spread


@HOST.replaces(f"{ALGORITHMS}:compute_grpo_outcome_advantage", cases.groups, optional=True)
def compute_grpo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = 1e-6,
    norm_adv_by_std_in_grpo: bool = True,
    config: Any = None,
) -> tuple[Tensor, Tensor]:
    alone, scale = (1 / (1 + epsilon), "group") if norm_adv_by_std_in_grpo else (1, "none")
    return _by_group(token_level_rewards, response_mask, index, alone, scale=scale, eps=epsilon)


@HOST.replaces(f"{ALGORITHMS}:compute_rloo_outcome_advantage", cases.groups, optional=True)
def compute_rloo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = 1e-6,
    config: Any = None,
) -> tuple[Tensor, Tensor]:
    options = {"baseline": "leave_one_out", "scale": "none"}
    return _by_group(token_level_rewards, response_mask, index, 1, **options)


@HOST.replaces(f"{CORRECTION}:compute_rollout_correction_weights", cases.corrections, optional=True)
@torch.no_grad()
def compute_rollout_correction_weights(
    log_ratio: Tensor,
    response_mask: Tensor,
    rollout_is: str = "token",
    rollout_is_threshold: str | float = 2.0,
    rollout_is_batch_normalize: bool = False,
) -> tuple[Tensor, dict[str, float]]:
    """Truncated or masked importance weights. Their metrics are computed by verl."""
    helper = sys.modules[CORRECTION]
    require_plain(log_ratio, response_mask)
    require(require_wide(log_ratio, response_mask) == log_ratio.dtype, "the mask is the wider")
    require_flags(response_mask)
    require(rollout_is in ("token", "sequence"), "the level is unknown")
    require(not rollout_is_batch_normalize, "the weights are normalised over the batch")
    upper, lower = helper._parse_rollout_is_threshold(rollout_is_threshold)
    given = log_ratio, log_ratio.new_zeros(()).expand_as(log_ratio), response_mask
    bounds: dict[str, Any] = {} if lower is None else {"min_ratio": lower, "outside": "drop"}
    weights, stats = rlhf_ext.importance_weights(
        *given, level=rollout_is, max_ratio=upper, **bounds
    )
    metrics = helper.compute_is_metrics(
        rollout_is_weights=weights,
        raw_rollout_is_weights=rlhf_ext.importance_weights(*given, level=rollout_is)[0],
        log_ratio_for_metrics=log_ratio if rollout_is == "token" else row_sums(*given)[..., None],
        response_mask=response_mask,
        rollout_is=rollout_is,
        rollout_is_threshold=upper,
        rollout_is_threshold_lower=lower,
    )
    if lower is not None:
        metrics["rollout_is_oob_ratio"] = stats["outside_fraction"].item()
    return weights, metrics
