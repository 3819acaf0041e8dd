import inspect
import math

import numpy as np
import pytest
import torch

import rlhf_ext
from rlhf_ext import reference
from tests.calls import OPS, arguments, assert_same_bits, every_op

both = pytest.mark.parametrize("module", [rlhf_ext, reference], ids=["compiled", "reference"])
ROWS, OFFSETS = torch.zeros(3), torch.tensor([0, 9])
IDS = torch.zeros(3, 9, dtype=torch.long)
TRAINED = torch.ones(3, 9, 5, requires_grad=True)

BAD = [
    ("gae", {"gamma": 1.5}, ValueError, r"gamma must be in \[0, 1\], got 1.5"),
    ("gae", {"gamma": math.nan}, ValueError, "gamma must be .* got nan"),
    ("gae", {"gamma": "1"}, TypeError, "gamma must be a number, got str"),
    ("gae", {"gamma": torch.tensor(1.0)}, TypeError, "gamma must be a number, got Tensor"),
    ("gae", {"lam": -0.1}, ValueError, r"lam must be in \[0, 1\], got -0.1"),
    ("gae", {"lam": torch.ones(9)}, ValueError, r"lam must have one entry per row, shape \[3\]"),
    ("gae", {"truncated": None}, ValueError, "come together, got only bootstrap_values"),
    ("gae", {"bootstrap_values": None}, ValueError, "come together, got only truncated"),
    ("gae", {"values": None}, TypeError, "values must be a tensor, got NoneType"),
    ("gae", {"rewards": torch.tensor(1.0)}, ValueError, "rewards must .* got a 0-d tensor"),
    ("gae", {"cu_seqlens": OFFSETS}, ValueError, r"rewards must be packed .* got \[3, 9\]"),
    ("gae", {"cu_seqlens": OFFSETS.float()}, TypeError, "cu_seqlens must have int32 or int64"),
    ("gae", {"cu_seqlens": OFFSETS[:0]}, ValueError, r"cu_seqlens must have shape \[rows \+ 1\]"),
    ("lambda_returns", {"lam": 2}, ValueError, "lam must be in"),
    ("discounted_returns", {"gamma": -1}, ValueError, "gamma must be in"),
    ("rollout_gae", {"dim": 2}, ValueError, r"dim must be in \[-2, 1\] .* got 2"),
    ("rollout_gae", {"dim": None}, TypeError, "dim must be an int, got NoneType"),
    ("rollout_gae", {"next_values": torch.zeros(9)}, ValueError, "final observation"),
    ("rollout_gae", {"next_values": ROWS}, ValueError, r"without dim 0, \[9\], got \[3\]"),
    ("rollout_gae", {"lam": 1.01}, ValueError, "lam must be in"),
    ("whiten", {"eps": -1}, ValueError, "eps must be finite and at least 0, got -1"),
    ("whiten", {"correction": -1}, ValueError, "correction must be"),
    ("whiten", {"keep_mean": "no"}, TypeError, "keep_mean must be a bool, got str"),
    ("whiten", {"process_group": "world"}, TypeError, "process_group must be .* got str"),
    ("whiten", {"process_group": 0, "dim": 0}, ValueError, "process_group needs dim=None"),
    ("kl_rewards", {"beta": ROWS}, ValueError, r"beta must be a number or a 0-d .* \[3\]"),
    ("kl_rewards", {"beta": -0.1}, ValueError, "beta must be finite and at least 0"),
    ("kl_rewards", {"beta": None}, TypeError, "beta must be a number, got NoneType"),
    ("kl_rewards", {"estimator": "kl"}, ValueError, "estimator must be one of 'k1', .* got 'kl'"),
    ("masked_kl", {"gradient": "k4"}, ValueError, "gradient must be one of"),
    ("masked_kl", {"clamp": -1}, ValueError, "clamp must be at least 0, got -1"),
    ("masked_kl", {"ref_logprobs": torch.ones(3, 9, requires_grad=True)}, ValueError, "swapped"),
    ("ppo_loss", {"clip": -0.2}, ValueError, "clip must be at least 0"),
    ("ppo_loss", {"clip_high": math.nan}, ValueError, "clip_high must be at least 0, got nan"),
    ("ppo_loss", {"dual_clip": 1}, ValueError, "dual_clip must be above 1, got 1"),
    ("ppo_loss", {"advantages": torch.ones(1, 9)}, ValueError, r"\[3\] or \[3, 1\], got \[1, 9\]"),
    ("ppo_loss", {"weights": torch.ones(9)}, ValueError, "weights must have the shape"),
    ("gspo_loss", {"clip": None}, TypeError, "clip must be a number, got NoneType"),
    ("cispo_loss", {"min_ratio": 2}, ValueError, "min_ratio must be .* at most max_ratio, 1.25"),
    ("sapo_loss", {"tau_negative": 0}, ValueError, "tau_negative must be finite and above 0"),
    ("dppo_loss", {"divergence": "js"}, ValueError, "divergence must be one of 'tv', 'kl'"),
    ("dppo_loss", {"max_ratio": -1}, ValueError, "max_ratio must be at least 0"),
    ("importance_weights", {"level": "row"}, ValueError, "level must be one of"),
    ("importance_weights", {"outside": "mask"}, ValueError, "outside must be one of"),
    ("group_advantages", {"groups": 4}, ValueError, "divides the number of scores, 27, got 4"),
    ("group_advantages", {"groups": 0}, ValueError, "divides the number of scores"),
    ("group_advantages", {"groups": torch.ones(27)}, TypeError, "groups must have an integer"),
    ("group_advantages", {"scores": IDS}, ValueError, r"scores must have shape \[S\]"),
    ("group_advantages", {"baseline": "loo"}, ValueError, "baseline must be one of"),
    ("group_advantages", {"scale": None}, ValueError, "scale must be one of"),
    ("group_advantages", {"process_group": 0}, TypeError, "process_group must be"),
    ("vtrace", {"max_rho": 0}, ValueError, "max_rho must be above 0, got 0"),
    ("vtrace", {"max_c": math.nan}, ValueError, "max_c must be at least 0, got nan"),
    ("vtrace", {"gamma": ROWS}, ValueError, "gamma must have the shape of rewards"),
    ("reverse_scan", {"dim": 2}, ValueError, "dim must be in"),
    ("token_logprobs", {"temperature": 0}, ValueError, "temperature must be finite and above 0"),
    ("token_logprobs", {"temperature": 1e-40}, ValueError, r"temperature must be in \[1e-30"),
    ("token_logprobs", {"tokens": torch.ones(3, 9)}, TypeError, "tokens must have int32 or int64"),
    ("token_logprobs", {"logits": torch.ones(3, 10, 5)}, ValueError, r"position, shape \[3, 10\]"),
    ("token_logprobs", {"logits": torch.ones(3, 9, 0)}, ValueError, "empty last axis"),
    ("token_logprobs", {"scale": 0}, ValueError, "scale must be finite and above 0"),
    ("token_logprobs", {"softcap": math.inf}, ValueError, "softcap must be finite and above 0"),
    ("exact_kl", {"scale": 1e30, "temperature": 0.1}, ValueError, "scale / temperature must be"),
    ("token_logprobs", {"support": IDS}, ValueError, r"support must have K ids .* got \[3, 9\]"),
    ("token_logprobs", {"support": torch.ones(3, 9, 2)}, TypeError, "support must have int32"),
    ("token_logprobs", {"vocab_start": 5}, ValueError, "vocab_start needs a process_group"),
    ("linear_logprobs", {"process_group": 0}, TypeError, "process_group must be .* got int"),
    ("linear_logprobs", {"allow_sync": 1}, TypeError, "allow_sync must be a bool, got int"),
    ("linear_logprobs", {"float32_logits": None}, TypeError, "float32_logits must be a bool"),
    ("linear_logprobs", {"weight": torch.ones(4, 5)}, ValueError, r"\[vocabulary, 4\] .* \[4, 5\]"),
    ("exact_kl", {"ref_logits": torch.ones(3, 9, 5, requires_grad=True)}, ValueError, "swapped"),
    ("exact_kl", {"reduction": "none", "normalizer": 1}, ValueError, "normalizer needs"),
    ("token_divergence", {"kind": "kl"}, ValueError, "kind must be one of 'reverse_kl', .* 'kl'"),
    ("token_divergence", {"beta": 0}, ValueError, 'beta must be above 0 .* kind="forward_kl"'),
    ("token_divergence", {"teacher_softcap": 0}, ValueError, "teacher_softcap must be finite"),
    ("token_divergence", {"teacher_logits": TRAINED}, ValueError, "teacher_logits .* swapped"),
    (
        "linear_divergence",
        {"teacher_hidden": TRAINED.repeat(1, 1, 2)[..., :7]},
        ValueError,
        "swapped",
    ),
    ("linear_divergence", {"teacher_hidden": torch.ones(27, 7)}, ValueError, "positions of hidden"),
    ("linear_divergence", {"teacher_weight": torch.ones(5, 4)}, ValueError, "with teacher_hidden"),
    (
        "linear_divergence",
        {"teacher_weight": torch.ones(6, 7), "teacher_bias": None},
        ValueError,
        "vocabulary of weight, 5 rows, got 6",
    ),
    ("linear_divergence", {"keep_bytes": 1e9}, TypeError, "keep_bytes must be an int, got float"),
    ("linear_logprobs", {"keep_bytes": -1}, ValueError, "keep_bytes must be at least 0, got -1"),
    ("masked_kl", {"old_logprobs": ROWS}, ValueError, "old_logprobs must have the shape"),
    ("ppo_loss", {"reduction": "row_sum"}, ValueError, "reduction must be one of .* got 'row_sum'"),
    ("masked_reduce", {"reduction": "row_mean", "normalizer": 2}, ValueError, "normalizer needs"),
    ("value_loss", {"clip": True}, TypeError, "clip must be a number, got bool"),
    ("masked_reduce", {"reduction": "mean"}, ValueError, "reduction must be one of .* got 'mean'"),
    ("masked_reduce", {"reduction": "sum", "normalizer": 2}, ValueError, "normalizer needs"),
    ("masked_reduce", {"reduction": "none", "normalizer": 0}, ValueError, "normalizer needs"),
    ("masked_reduce", {"normalizer": math.inf}, ValueError, "normalizer must be finite"),
]


@both
@pytest.mark.parametrize(("name", "change", "error", "message"), BAD)
def test_the_error_names_the_cause(module, name, change, error, message):
    with pytest.raises(error, match=message):
        getattr(module, name)(**{**arguments(name), **change})


@both
@every_op
def test_every_tensor_is_checked(module, name):
    given = arguments(name)
    for key, value in given.items():
        if not isinstance(value, torch.Tensor):
            continue
        faults = [
            (value.tolist(), TypeError, f"{key} must be a tensor, got list"),
            (value.to(torch.complex64), TypeError, f"{key} must have .* got torch.complex64"),
            (value.to_sparse(), TypeError, f"{key} must be a dense tensor, got layout .*sparse"),
            (value.to("meta"), ValueError, rf"must be on .*\b{key}\b|{key} must be on"),
            (value[:1], ValueError, r"must have .* got \["),  # It would broadcast.
        ]
        if value.is_floating_point() and name != "group_advantages":
            faults.append((value.long(), TypeError, f"{key} must have float32, .* torch.int64"))
        for bad, error, message in faults:
            with pytest.raises(error, match=message):
                getattr(module, name)(**{**given, key: bad})


@both
def test_numpy_numbers_are_numbers(module):
    given = arguments("rollout_gae")
    expected = module.rollout_gae(**given, gamma=0.5, lam=1)
    given |= {"dim": np.int64(0), "gamma": np.float32(0.5), "lam": np.int32(1)}
    assert_same_bits(module.rollout_gae(**given), expected)


def test_the_twins_have_the_same_signatures():
    names = [*OPS, "sample_tokens"]  # That one gives ids, and has tests of its own.
    assert sorted(reference.__all__) == sorted(names)
    assert set(rlhf_ext.__all__) == {*names, "AdaptiveKL", "reference", "__version__"}
    for name in names:
        assert inspect.signature(getattr(reference, name)) == inspect.signature(
            getattr(rlhf_ext, name)
        )
