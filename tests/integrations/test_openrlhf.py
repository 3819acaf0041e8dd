"""Run with stand_ins/ on PYTHONPATH, for the flash_attn and vllm that OpenRLHF imports."""

import functools
import json

import pytest
import ray
import torch
from openrlhf.models import actor, loss, utils
from openrlhf.trainer.ppo_utils import experience_maker

from rlhf_ext.integrations import openrlhf as ours
from tests.integrations.comparing import (
    assert_agrees,
    assert_probes_hold,
    exact_responses,
    responses,
    with_ops_seen,
)
from tests.integrations.processes import run_python

Maker = experience_maker.RemoteExperienceMaker
SIZES = [
    {},
    {"dp_size": 4},  # Ignored without the counts.
    {"dp_size": 4, "batch_num_tokens": torch.tensor(999), "global_batch_size": torch.tensor(40.0)},
]
CORRECTIONS = [
    {},
    {"is_correction_level": "token", "is_correction_mode": "clip"},
    {"is_correction_level": "token", "is_correction_mode": "mask"},
    {"is_correction_level": "seq", "is_correction_threshold": (0.9, 1.1)},
]


@pytest.fixture(autouse=True, scope="module")
def _probed():
    """Some probes wait for the first call, whose test would take their kernels for its own."""
    ours._experience_swaps()


@pytest.fixture(autouse=True)
def _unpatched_afterwards():
    yield
    ours.unpatch()


def method(name):
    return getattr(ours, name), functools.partial(getattr(Maker, name), None)


@pytest.mark.parametrize("discounts", [(1.0, 1.0), (0.99, 0.95), (1, 0.5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, None])
def test_advantages_and_returns_at_every_position(discounts, dtype, mask_dtype):
    batch = responses(0, mask_dtype)
    mask = batch.mask if mask_dtype else None
    arguments = (batch.b.to(dtype), batch.a, mask, *discounts)
    assert_agrees(*method("get_advantages_and_returns"), lambda f: f(*arguments))
    rest = (batch.a.to(dtype), mask, discounts[0])
    assert_agrees(*method("get_cumulative_returns"), lambda f: f(*rest))


def test_a_hole_is_zeroed_not_skipped():
    values, mask = torch.tensor([[0.5, 0.6, 9, 9, 0.7, 0.8, 9], [1, 1, 0, 0, 1, 1, 0]])[:, None]
    advantages, _ = ours.get_advantages_and_returns(values, torch.eye(7)[5:6], mask, 1, 0.5)
    torch.testing.assert_close(advantages, torch.tensor([[-0.1, -0.4, 0.4, 0.8, 0.2, 0.2, 0]]))


def test_advantages_in_16_bits_are_left_to_openrlhf():
    batch = responses(0)
    arguments = (batch.b.bfloat16(), batch.a.bfloat16(), batch.mask, 1.0, 1.0)
    assert_agrees(*method("get_advantages_and_returns"), lambda f: f(*arguments), served=False)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
@pytest.mark.parametrize(("unbiased", "has_old"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_kl(estimator, unbiased, has_old, dtype):
    batch = responses(0)
    rest = (batch.old.to(dtype), batch.new + 2 * batch.a if has_old else None, estimator, unbiased)
    functions = (ours.compute_approx_kl, utils.compute_approx_kl)
    served = dtype != torch.float64
    assert_agrees(*functions, lambda f, x: f(x, *rest), batch.new.to(dtype), served=served)


@pytest.mark.parametrize("by_token", [True, False])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("correction", CORRECTIONS)
@pytest.mark.parametrize("dual_clip", [None, 1.5])
def test_policy_loss(by_token, sizes, correction, dual_clip):
    batch = responses(1, torch.int64 if dual_clip else torch.bool)
    options = (0.2, 0.28, dual_clip, by_token)
    rest = (batch.old, batch.a, batch.mask, batch.old + 0.6 * batch.b)
    call = lambda cls, leaf: cls(*options, **correction)(leaf, *rest, **sizes)  # noqa: E731
    assert_agrees(ours.PolicyLoss, loss.PolicyLoss, call, batch.new)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("correction", CORRECTIONS[:2])
@pytest.mark.parametrize("dual_clip", [None, 1.05])
def test_gspo_with_an_advantage_for_each_token(sizes, correction, dual_clip):
    batch = exact_responses()
    rest = (batch.old, batch.a, batch.mask, batch.old + 0.6 * batch.b)
    options = {"policy_loss_type": "gspo", "dual_clip": dual_clip, **correction}
    call = lambda cls, leaf: cls(0.03, 0.04, **options)(leaf, *rest, **sizes)  # noqa: E731
    assert_agrees(ours.PolicyLoss, loss.PolicyLoss, call, batch.new)


def test_the_probes():
    ours._experience_swaps()
    assert_probes_hold(ours._HOST.probes)


def test_the_log_ratio_s_limit():
    rest = (torch.zeros(1, 2), -torch.ones(1, 2), torch.ones(1, 2))
    call = lambda cls, leaf: cls()(leaf, *rest)  # noqa: E731
    assert_agrees(ours.PolicyLoss, loss.PolicyLoss, call, torch.tensor([[25.0, 19.0]]))


@pytest.mark.parametrize(
    "options",
    [
        {
            "is_correction_level": "token",
            "is_correction_gating": "tv",
            "is_correction_threshold": (0, 0.1),
        },
    ],
)
def test_policy_losses_left_to_openrlhf(options):
    batch = responses(0)
    rest = (batch.old, batch.a, batch.mask, batch.old + batch.b)
    call = lambda cls, leaf: cls(**options)(leaf, *rest)  # noqa: E731
    assert_agrees(ours.PolicyLoss, loss.PolicyLoss, call, batch.new, served=False)


@pytest.mark.parametrize("by_token", [True, False])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("clip", [None, 0.5])
def test_value_loss(by_token, sizes, clip):
    batch = responses(2)
    call = lambda cls, x: cls(clip, by_token)(x, batch.b, batch.c, batch.mask, **sizes)  # noqa: E731
    assert_agrees(ours.ValueLoss, loss.ValueLoss, call, batch.a)


@pytest.mark.parametrize("mask", [None, torch.zeros(12, 37, dtype=torch.bool)])
@pytest.mark.parametrize("name", ["PolicyLoss", "ValueLoss"])
def test_no_mask_and_no_token(name, mask):
    batch = responses(0)
    classes = (getattr(ours, name), getattr(loss, name))
    assert_agrees(*classes, lambda cls: cls(0.2)(batch.new, batch.old, batch.a, mask))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_log_probs_and_what_they_do_to_the_logits(dtype, temperature):
    labels = torch.randint(301, (3, 5))

    def call(function, leaf):
        logits = leaf * 1
        return function(logits, labels, temperature), logits.detach()

    functions = (ours.log_probs_from_logits, utils.log_probs_from_logits)
    assert_agrees(*functions, call, torch.randn(3, 5, 301).to(dtype))


def test_logits_are_divided_once_when_the_op_refuses_the_labels():
    labels = torch.randint(301, (3, 4))  # `gather` takes fewer labels than positions.

    def call(function, leaf):
        logits = leaf * 1
        return function(logits, labels, 0.7), logits.detach()

    functions = (ours.log_probs_from_logits, utils.log_probs_from_logits)
    assert_agrees(*functions, call, torch.randn(3, 5, 301).bfloat16(), served=False)


def test_several_labels_a_position_get_openrlhf_s_own_error():
    for function in (ours.log_probs_from_logits, utils.log_probs_from_logits):
        with pytest.raises(RuntimeError, match="same number of dimensions"):
            function(torch.randn(3, 5, 301).bfloat16(), torch.randint(301, (3, 5, 4)))


def test_a_patch_reaches_existing_objects_and_can_be_undone(capsys):
    batch, maker = responses(0), object.__new__(Maker)
    policy, value = loss.PolicyLoss(), loss.ValueLoss(0.5)
    logits, labels = torch.randn(2, 3, 9), torch.randint(9, (2, 3))

    def step():
        return (
            maker.get_advantages_and_returns(batch.b, batch.a, batch.mask, 1.0, 0.9),
            maker.get_cumulative_returns(batch.a, batch.mask, gamma=0.9),
            experience_maker.compute_approx_kl(batch.new, batch.old, kl_estimator="k3"),
            actor.log_probs_from_logits(logits, labels),
            policy(batch.new, batch.old, batch.a, batch.mask)[:3],
            value(batch.a, batch.b, batch.c, batch.mask),
        )

    expected = step()
    ours.patch()
    ours.patch()
    assert capsys.readouterr().err.count("rlhf_ext: patched openrlhf 0.11.2") == 1
    found, seen = with_ops_seen(step)
    assert seen == {
        "gae",
        "discounted_returns",
        "masked_kl",
        "token_logprobs",
        "ppo_loss",
        "value_loss",
    }
    torch.testing.assert_close(found, expected)
    ours.unpatch()
    assert with_ops_seen(step)[1] == set()


def test_nothing_is_patched_over_someone_else_s_patch(monkeypatch):
    ours._experience_swaps()
    before = Maker.get_advantages_and_returns
    monkeypatch.setattr(loss.ValueLoss, "forward", lambda *args: None)
    with pytest.raises(RuntimeError, match=r"something else has replaced .*ValueLoss\.forward"):
        ours.patch()
    assert Maker.get_advantages_and_returns is before


@pytest.mark.slow
def test_ray_workers_patch_when_they_import_openrlhf_and_no_sooner():
    done = run_python("-m", "tests.integrations.openrlhf_job")
    reports = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("[{")))
    common = {"torch_came_early": False, "own_hook_ran": True}
    assert reports == [common | {"patched": [True] * 6}, common | {"patched": [True] * 4}]
    assert (done.stdout + done.stderr).count("rlhf_ext: patched") == 1


@pytest.mark.parametrize("submitted", [True, False])
def test_a_hook_that_cannot_be_chained_is_left_alone_with_a_warning(monkeypatch, submitted):
    key = "worker_process_setup_hook"
    job = {"runtime_env": {key: "their.hook"} if submitted else {}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))
    monkeypatch.setattr(ray, "init", lambda runtime_env: runtime_env)
    given = {"env_vars": {"A": "b"}} | ({} if submitted else {key: print})
    ours.patch()
    with pytest.warns(RuntimeWarning, match="workers may not be: the job has a"):
        assert ray.init(runtime_env=given) == given


@pytest.mark.slow
def test_the_launcher_patches_and_runs_openrlhf_s_command():
    done = run_python("-m", "rlhf_ext.integrations.openrlhf", "--help")
    assert done.stderr.count("rlhf_ext: patched openrlhf") == 1
    assert "usage: train_ppo_ray.py" in done.stdout
