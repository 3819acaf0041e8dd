"""OpenRLHF's policy loss and value loss, as `forward` methods for its modules."""

from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from rlhf_ext.integrations._responses import row_sums, sequences, undivided
from rlhf_ext.integrations._serving import require, require_flags, require_plain, require_wide


@torch.no_grad()
def _corrected(
    module: Any, old: Tensor, rollout: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """The importance weights, the sampler's KL, and the share that is out of bounds."""
    from openrlhf.models.utils import masked_mean as mean

    require(module.is_correction_gating == "ratio", "the correction is not gated by the ratio")
    require_wide(old, rollout)
    log_weights, by_sequence = old - rollout, module.is_correction_level == "seq"
    weights = log_weights.exp()
    gated = mean(log_weights, mask, -1).exp().unsqueeze(-1) if by_sequence else weights
    bounded = gated.clamp(*module.is_correction_threshold)
    outside = bounded != gated
    weights = bounded if module.is_correction_mode == "clip" else weights.masked_fill(outside, 0)
    return weights, -mean(log_weights, mask), mean(outside.float(), None if by_sequence else mask)


def _row_means(log_probs: Tensor, base: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """Log-probs and old ones for which `ppo_loss` is OpenRLHF's GSPO.

    Its gradient goes through the row's mean, where `gspo_loss` gives each token its own advantage.
    """
    require(mask is not None, "GSPO has no mask")
    means = row_sums(log_probs, base, mask) / mask.sum(-1).clamp(min=1)
    require((means <= 20).all(), "a row's log-ratio is past our limit of 20")
    return means.unsqueeze(-1).expand_as(log_probs), means.new_zeros(()).expand_as(log_probs)


def _divide(
    total: Tensor, mask: Tensor | None, tokens: Tensor, by_token: bool, *sizes: Any
) -> Tensor:
    """Divides the sum of the tokens' losses, or of the rows' means, as `aggregate_loss` does."""
    dp_size, batch_num_tokens, global_batch_size = sizes
    count = batch_num_tokens if by_token else global_batch_size
    if mask is None:
        require(by_token and count is None, "there is no mask")
    elif count is not None:
        return total / count * dp_size
    elif not by_token:
        return total / sequences(mask)
    return total / tokens


def policy_forward(
    self: Any,
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    action_mask: Tensor | None = None,
    rollout_log_probs: Any = None,
    dp_size: int = 1,
    batch_num_tokens: float | Tensor | None = None,
    global_batch_size: float | Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    require(self.policy_loss_type in ("ppo", "gspo"), "the policy loss is unknown")
    require_plain(log_probs, old_log_probs, advantages, action_mask, rollout_log_probs)
    require_wide(log_probs, old_log_probs)
    require_flags(action_mask)
    require(advantages.dim() == log_probs.dim(), "the advantages have fewer axes")
    weights = sampler_kl = filtered = None
    corrects, compared = self.is_correction_level != "off", (log_probs, old_log_probs)
    require(not corrects or rollout_log_probs is not None, "the sampler's log-probs are missing")
    if self.policy_loss_type == "gspo":
        require_wide(log_probs, base := rollout_log_probs if corrects else old_log_probs)
        compared = _row_means(log_probs, base, action_mask)
    elif corrects:
        weights, sampler_kl, filtered = _corrected(
            self, old_log_probs, rollout_log_probs, action_mask
        )
    total, stats = rlhf_ext.ppo_loss(
        *compared,
        advantages,
        action_mask,
        clip=self.clip_eps_low,
        clip_high=self.clip_eps_high,
        dual_clip=self.dual_clip,
        weights=weights,
        **undivided(not self.token_level_loss),
    )
    tokens, sizes = stats["tokens"], (dp_size, batch_num_tokens, global_batch_size)
    loss = _divide(total, action_mask, tokens, self.token_level_loss, *sizes)
    # OpenRLHF takes its KL before the log-ratio's clamp, and its means over no tokens are NaN.
    unclamped = rlhf_ext.masked_kl(
        old_log_probs.detach(), log_probs.detach(), action_mask, estimator="k1", reduction="sum"
    )
    clipped = stats["clip_fraction"] * (tokens / tokens)
    return loss, clipped.float(), unclamped / tokens, sampler_kl, filtered


def value_forward(
    self: Any,
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    action_mask: Tensor | None = None,
    dp_size: int = 1,
    batch_num_tokens: float | Tensor | None = None,
    global_batch_size: float | Tensor | None = None,
) -> Tensor:
    require_plain(values, old_values, returns, action_mask)
    require_wide(values, returns)
    require_flags(action_mask)
    if self.clip_eps is None:
        old_values = returns  # Unused, and so perhaps None.
    require_wide(values, old_values)
    reducing = undivided(not self.token_level_loss)
    total, stats = rlhf_ext.value_loss(
        values, old_values, returns, action_mask, clip=self.clip_eps, **reducing
    )
    sizes = (dp_size, batch_num_tokens, global_batch_size)
    return _divide(total, action_mask, stats["tokens"], self.token_level_loss, *sizes)
