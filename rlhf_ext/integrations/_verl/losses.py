"""verl's policy losses, value loss and KL."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from rlhf_ext.integrations._binding import Binding
from rlhf_ext.integrations._probes import verl as cases
from rlhf_ext.integrations._responses import row_sums, sequences, undivided
from rlhf_ext.integrations._serving import (
    require,
    require_flags,
    require_plain,
    require_wide,
)
from rlhf_ext.integrations._verl.theirs import ALGORITHMS, HOST

_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_BY_ROWS = "seq-mean-token-mean"
_AlgoConfig = HOST.find(f"{ALGORITHMS}:AlgoConfig")

Result = tuple[Tensor, dict[str, Any]]


def _divide(
    total: Tensor,
    mask: Tensor,
    tokens: Tensor,
    mode: str,
    dp_size: int = 1,
    batch_num_tokens: int | None = None,
    global_batch_size: int | None = None,
    loss_scale_factor: int | None = None,
) -> Tensor:
    """Divides the sum of the tokens' losses, or of the rows' means, as `agg_loss` does."""
    require(mode in cases.MODES, "the loss_agg_mode is unknown")
    if mode != "token-sum":
        count: Any = batch_num_tokens if mode == "token-mean" else global_batch_size
        if count is None:
            require(dp_size <= 1, "the global batch's size is missing")
            count = tokens if mode == "token-mean" else sequences(mask)
        if mode == "seq-mean-token-sum-norm":
            count = count * (mask.shape[-1] if loss_scale_factor is None else loss_scale_factor)
        total = total / count
    return total if dp_size == 1 else total * dp_size


# verl gives the entries of `global_batch_info` to `agg_loss`, as keyword arguments.
_BATCH_INFO = Binding(HOST.find(f"{ALGORITHMS}:agg_loss"), _divide)


@dataclasses.dataclass
class _Call:
    """The arguments of any of verl's policy losses."""

    old: Tensor
    new: Tensor
    advantages: Tensor
    mask: Tensor
    mode: str
    config: Any
    weights: Tensor | None

    def __post_init__(self) -> None:
        config, per_token = self.config, (self.advantages, self.weights)
        require(not isinstance(config, _AlgoConfig | None), "the config is no actor's")
        require_plain(self.new, self.old, self.mask, *per_token)
        require_wide(self.new, self.old)
        require_flags(self.mask)
        # The ops would take `[rows]` as one number a row, where verl broadcasts it along time.
        same_axes = all(x is None or x.dim() == self.new.dim() for x in per_token)
        require(same_axes, "the advantages or weights have fewer axes than the log-probs")

    @property
    def clips(self) -> dict[str, float]:
        config = self.config
        own = {"clip": config.clip_ratio_low, "clip_high": config.clip_ratio_high}
        return {name: config.clip_ratio if clip is None else clip for name, clip in own.items()}

    def third_clip(self, default: float) -> float:
        limit = self.config.get("clip_ratio_c", default)
        require(limit is not None, "clip_ratio_c is None")
        return limit

    def run(self, op: Callable[..., Result], **options: Any) -> Result:
        """Returns the loss, reduced as verl does, and the op's statistics."""
        options |= {"weights": self.weights, **undivided(self.mode == _BY_ROWS)}
        total, stats = op(self.new, self.old, self.advantages, self.mask, **options)
        counts = _BATCH_INFO.known(self.config.global_batch_info)
        return _divide(total, self.mask, stats["tokens"], self.mode, **counts), stats


def _policy_loss(
    name: str, mode: str
) -> Callable[[Callable[[_Call], Result]], Callable[..., Result]]:
    """Decorates a function of a `_Call`, to give it the signature and the metrics of verl's."""

    def decorate(compute: Callable[[_Call], Result]) -> Callable[..., Result]:
        def loss_of(
            old_log_prob: Tensor,
            log_prob: Tensor,
            advantages: Tensor,
            response_mask: Tensor,
            loss_agg_mode: str = mode,
            config: Any = None,
            rollout_is_weights: Tensor | None = None,
        ) -> Result:
            tensors = old_log_prob, log_prob, advantages, response_mask
            loss, stats = compute(_Call(*tensors, loss_agg_mode, config, rollout_is_weights))
            keys = [
                key
                for key in ("clip_fraction", "mean_log_ratio", "dual_clip_fraction")
                if key in stats
            ]
            # Together, so that a GPU is waited for once.
            clipped, log_ratio, *capped = torch.stack([stats[key] for key in keys]).tolist()
            return loss, {
                "actor/pg_clipfrac": clipped,
                "actor/ppo_kl": -log_ratio,
                "actor/pg_clipfrac_lower": capped[0] if capped else 0.0,
            }

        loss_of.__name__ = loss_of.__qualname__ = f"compute_policy_loss_{name}"
        loss_of.__doc__ = compute.__doc__
        probing: Any = {"options": tuple(cases.SETTINGS), "optional": name != "vanilla"}
        return HOST.replaces(f"{ALGORITHMS}:{loss_of.__name__}", cases.policy_losses, **probing)(
            loss_of
        )

    return decorate


@_policy_loss("vanilla", "token-mean")
def compute_policy_loss_vanilla(call: _Call) -> Result:
    """The dual-clipped PPO loss, and verl's three metrics of it."""
    return call.run(rlhf_ext.ppo_loss, **call.clips, dual_clip=call.third_clip(3.0))


@_policy_loss("gspo", _BY_ROWS)
def compute_policy_loss_gspo(call: _Call) -> Result:
    sums = row_sums(call.new.detach(), call.old, call.mask)
    require((sums <= 10 * call.mask.sum(-1)).all(), "a row's log-ratio is past verl's limit of 10")
    loss, stats = call.run(rlhf_ext.gspo_loss, **call.clips)
    # Here verl does not limit each token's log-ratio.
    return loss, stats | {"mean_log_ratio": sums.sum() / stats["tokens"].clamp(min=1)}


@_policy_loss("cispo", "token-mean")
def compute_policy_loss_cispo(call: _Call) -> Result:
    low, high = call.clips.values()
    return call.run(rlhf_ext.cispo_loss, min_ratio=max(1 - low, 0), max_ratio=1 + high)


@_policy_loss("sapo", _BY_ROWS)
def compute_policy_loss_sapo(call: _Call) -> Result:
    require_wide(call.advantages)  # verl rounds the temperatures to their dtype.
    call.mode, config = _BY_ROWS, call.config
    return call.run(rlhf_ext.sapo_loss, tau_positive=config.tau_pos, tau_negative=config.tau_neg)


def _dppo(call: _Call, divergence: str) -> Result:
    require_wide(call.new)  # verl takes each one's `exp` in its own dtype.
    require_wide(call.old)
    options: dict[str, Any] = {**call.clips, "divergence": divergence}
    loss, stats = call.run(
        rlhf_ext.dppo_loss, max_ratio=(limit := call.third_clip(20.0)), **options
    )
    # verl also counts the tokens that are kept with a ratio past the limit.
    new = call.new.detach()
    past = (new - call.old > math.log(limit)).logical_and_(call.mask)
    of_those = rlhf_ext.dppo_loss(new, call.old, call.advantages, past, **options)[1]
    kept = of_those["tokens"] * (1 - of_those["clip_fraction"])
    return loss, stats | {"dual_clip_fraction": kept / stats["tokens"].clamp(min=1)}


@_policy_loss("dppo_tv", "token-mean")
def compute_policy_loss_dppo_tv(call: _Call) -> Result:
    return _dppo(call, "tv")


@_policy_loss("dppo_kl", "token-mean")
def compute_policy_loss_dppo_kl(call: _Call) -> Result:
    return _dppo(call, "kl")


@HOST.replaces(f"{ALGORITHMS}:compute_value_loss", cases.value_losses)
def compute_value_loss(
    vpreds: Tensor,
    returns: Tensor,
    values: Tensor,
    response_mask: Tensor,
    cliprange_value: float,
    loss_agg_mode: str = "token-mean",
    dp_size: int = 1,
    batch_num_tokens: int | None = None,
    global_batch_size: int | None = None,
    loss_scale_factor: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The clipped value loss, and the share of tokens clipped."""
    require_plain(vpreds, returns, values, response_mask)
    require_wide(values)
    require_wide(vpreds, returns)
    require_flags(response_mask)
    # At 0 every token is on the edge, where verl splits the gradient.
    require(cliprange_value > 0, "the clip range is 0")
    total, stats = rlhf_ext.value_loss(
        vpreds,
        values,
        returns,
        response_mask,
        clip=cliprange_value,
        **undivided(loss_agg_mode == _BY_ROWS),
    )
    counts = (dp_size, batch_num_tokens, global_batch_size, loss_scale_factor)
    loss = _divide(total, response_mask, stats["tokens"], loss_agg_mode, *counts)
    return loss, stats["clip_fraction"]


@HOST.replaces(f"{ALGORITHMS}:kl_penalty", cases.kls)
def kl_penalty(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    """Estimates the KL per token. A name that ends in "+" takes the gradient of k2."""
    require_plain(logprob, ref_logprob)
    require_wide(logprob, ref_logprob)
    name = kl_penalty.removesuffix("+")
    estimator, gradient = _ESTIMATORS.get(name, name), None if name == kl_penalty else "k2"
    require(estimator != "k1" or gradient, "k1 is one subtraction, and no faster here")
    # verl also limits the log-ratio to 20, where k3 is past this limit on either side.
    clamp = 10.0 if estimator == "k3" else None
    return rlhf_ext.masked_kl(
        logprob, ref_logprob, estimator=estimator, gradient=gradient, clamp=clamp, reduction="none"
    )
