"""One ordinary call of every op, for the tests of what all ops must do."""

import math

import pytest
import torch

POLICY_LOSSES = ["ppo_loss", "gspo_loss", "cispo_loss", "sapo_loss", "dppo_loss"]
# Each per-token loss, and the tensors that it takes before the mask.
LOSS_INPUTS = {
    "masked_reduce": ["x"],
    "masked_kl": ["logprobs", "ref_logprobs"],
    **{name: ["logprobs", "old_logprobs", "advantages"] for name in POLICY_LOSSES},
    "value_loss": ["values", "old_values", "returns"],
}
LOSSES = sorted(LOSS_INPUTS)
REQUIRED = {"gspo_loss": {"clip": 0.05}, "cispo_loss": {"max_ratio": 1.25}}
SCANS = ["discounted_returns", "gae", "lambda_returns"]
PACKABLE = [*SCANS, "kl_rewards", "importance_weights", *LOSSES]
FROM_LOGITS = ["token_logprobs", "token_logprobs_and_entropy"]
FROM_HIDDEN = ["linear_logprobs", "linear_logprobs_and_entropy"]
LINEAR = [*FROM_HIDDEN, "linear_divergence"]
VOCABULARY = [*FROM_LOGITS, *LINEAR, "exact_kl", "token_divergence"]
KINDS = ["reverse_kl", "forward_kl", "jsd"]
WITH_DIM = ["rollout_gae", "vtrace", "reverse_scan", "whiten"]
PER_TOKEN = [*PACKABLE, *WITH_DIM]
OPS = [*PER_TOKEN, "group_advantages", *VOCABULARY]

every_op = pytest.mark.parametrize("name", OPS)
every_loss = pytest.mark.parametrize("name", LOSSES)


def arguments(name, shape=(3, 9), dtype=torch.float32, device="cpu", cu_seqlens=None, vocabulary=5):
    """Keyword arguments, the first one first, with every optional tensor given."""
    rows = shape[:-1] if cu_seqlens is None else (len(cu_seqlens) - 1,)

    def real(size=shape):
        return (torch.randn(size) * 0.3).to(device, dtype)

    def flag(size=shape, rate=0.7):
        return (torch.rand(size) < rate).to(device)

    if name == "exact_kl":
        pair = {key: real((*shape, vocabulary)) for key in ("logits", "ref_logits")}
        return {**pair, "mask": flag(), "temperature": 0.7, "reduction": "seq_mean_token_mean"}
    if name.endswith("divergence"):
        own = {key: real((*shape, vocabulary)) for key in ("logits", "teacher_logits")}
        if name in LINEAR:
            own = {}
            for side, width in {"": 4, "teacher_": 7}.items():
                sizes = {
                    "hidden": (*shape, width),
                    "weight": (vocabulary, width),
                    "bias": (vocabulary,),
                }
                own |= {side + key: real(size) for key, size in sizes.items()}
        softmaxes = {"temperature": 0.7, "scale": 5.0, "teacher_scale": 4.0}
        return {**own, "mask": flag(), "kind": "jsd", "beta": 0.3, **softmaxes}
    if name in VOCABULARY:
        own = {"logits": real((*shape, vocabulary))}
        if name in FROM_HIDDEN:
            own = {"hidden": real((*shape, 4)), "weight": real((vocabulary, 4))}
            own["bias"] = real((vocabulary,))
        tokens = torch.randint(vocabulary, shape).to(device)
        return {**own, "tokens": tokens, "mask": flag(), "temperature": 0.7}
    if name in ("rollout_gae", "vtrace"):
        keys = ["rewards", "values", "next_values"] + ["log_ratios"] * (name == "vtrace")
        flags = {"terminated": flag(rate=0.1), "truncated": flag(rate=0.1)}
        return {**{key: real() for key in keys}, **flags, "dim": 0}
    if name == "reverse_scan":
        return {"terms": real(), "factors": (real() + 0.5) * flag(rate=0.9), "dim": 0}
    if name == "group_advantages":
        size = (math.prod(shape),)
        groups = torch.randint(size[0] // 4 + 1, size).to(device)
        return {"scores": real(size), "groups": groups, "mask": flag(size)}
    if name in ("gae", "lambda_returns"):
        own = {"rewards": real(), "values": real(), "mask": flag()}
        own |= {"truncated": flag(rows), "bootstrap_values": real(rows)}
    elif name == "kl_rewards":
        own = {"scores": real(rows), "logprobs": real(), "ref_logprobs": real(), "mask": flag()}
        own |= {"beta": 0.1, "truncated": flag(rows, 0.3)}
    elif name == "importance_weights":
        own = {"logprobs": real(), "sampler_logprobs": real(), "mask": flag()}
        own |= {"level": "geometric", "max_ratio": 1.02}
    else:
        keys = {"discounted_returns": ["rewards"], "whiten": ["x"], **LOSS_INPUTS}[name]
        keys = keys + ["weights"] * (name in POLICY_LOSSES)
        own = {**{key: real() for key in keys}, "mask": flag(), **REQUIRED.get(name, {})}
    if name in LOSSES:
        own["reduction"] = "seq_mean_token_mean"
    return own if cu_seqlens is None else {**own, "cu_seqlens": cu_seqlens.to(device)}


def tensors(value):
    """All tensors in nested tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    return [t for item in value for t in tensors(item)] if isinstance(value, tuple) else []


def trained(name):
    """How many of the first arguments get gradients."""
    if name == "reverse_scan":
        return 2
    return 3 if name in LINEAR else int(name in LOSSES or name in VOCABULARY)


def results(function, name, given):
    """Everything the call gives, then the gradients, with that of the first argument last."""
    leaves = {key: given[key].detach().requires_grad_() for key in list(given)[: trained(name)]}
    found = tensors(function(**{**given, **leaves}))
    if not leaves:
        return found
    total = sum(t.sum() for t in found if t.requires_grad)
    return [*(t.detach() for t in found), *torch.autograd.grad(total, list(leaves.values()))[::-1]]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
