import inspect

import pytest
import ray
import torch
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos as theirs
from verl.utils import torch_functional

from rlhf_ext.integrations import verl as ours
from tests.integrations import verl_steps
from tests.integrations.comparing import assert_agrees, responses, with_ops_seen
from tests.integrations.processes import run_python
from tests.integrations.verl_steps import actor_config

NAMES = ours.__all__[:5]
MODES = [
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
]
COUNTS = [
    {},
    {"dp_size": 4, "batch_num_tokens": 999, "global_batch_size": 40},
    {"batch_num_tokens": torch.tensor(300), "global_batch_size": 7, "loss_scale_factor": 512},
]
SERVED = {"gae", "whiten", "ppo_loss_training", "value_loss_training", "masked_kl_training"}


def pair(name):
    return getattr(ours, name), getattr(theirs if name != NAMES[4] else torch_functional, name)


@pytest.fixture(autouse=True)
def _unpatched_afterwards():
    yield
    ours.unpatch()


@pytest.mark.parametrize("name", NAMES)
def test_signatures(name):
    found, expected = (
        [(p.name, p.default) for p in inspect.signature(inspect.unwrap(f)).parameters.values()]
        for f in pair(name)
    )
    assert found == expected


@pytest.mark.parametrize("discounts", [(1.0, 1.0), (0.99, 0.95), (0, 0.5), torch.tensor([0.9, 1])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("mask_dtype", [torch.int64, torch.float32])
def test_advantages(discounts, dtype, mask_dtype):
    batch = responses(0, mask_dtype)
    arguments = (batch.a, batch.b.to(dtype), batch.mask, *discounts)
    assert_agrees(*pair(NAMES[0]), lambda f: f(*arguments), where=batch.keep)


def test_advantages_left_to_verl():
    batch = responses(0, torch.int64)
    for arguments in [
        (batch.a.bfloat16(), batch.b.bfloat16(), batch.mask, 1.0, 1.0),
        (batch.a, batch.b, batch.mask / 2, 1.0, 1.0),
        (batch.a, batch.b, batch.mask, 1.01, 1.0),
        (batch.a, batch.b, batch.mask, 1.0, torch.rand(12)),
    ]:
        assert_agrees(*pair(NAMES[0]), lambda f, given=arguments: f(*given), served=False)


@pytest.mark.parametrize(("kept", "message"), [(0, "At least one element"), (1, "mask is one")])
def test_too_few_tokens_raise_as_in_verl(kept, message):
    mask = (torch.arange(6) < kept).long().view(2, 3)
    with pytest.raises(ValueError, match=message):
        ours.compute_gae_advantage_return(torch.ones(2, 3), torch.ones(2, 3), mask, 1.0, 1.0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("seed", range(4))
def test_policy_loss(mode, counts, seed):
    batch = responses(seed, [torch.bool, torch.int64, torch.float32, torch.bool][seed])
    clips = [{}, {"clip_ratio_high": 0.28, "clip_ratio_c": 1.5}, {"clip_ratio_low": None}, {}][seed]
    config = actor_config(global_batch_info=counts, clip_ratio=0.1, **clips)
    weights = batch.b.exp() if seed == 1 else None
    advantages = batch.a[:, :1] if seed == 2 else batch.a
    new = batch.new.bfloat16() if seed == 3 else batch.new

    def call(function, leaf):
        return function(batch.old, leaf, advantages, batch.mask, mode, config, weights)

    assert_agrees(*pair(NAMES[1]), call, new)
    assert all(call(ours.compute_policy_loss_vanilla, new)[1].values())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64])
def test_value_loss(mode, counts, mask_dtype):
    batch = responses(0, mask_dtype)
    rest = (batch.b, batch.c, batch.mask, 0.5, mode)
    assert_agrees(*pair(NAMES[2]), lambda f, leaf: f(leaf, *rest, **counts), batch.a)


@pytest.mark.parametrize("mode", MODES)
def test_with_no_token_the_losses_are_nan_where_verl_s_are(mode):
    batch, config = responses(0), actor_config()
    none = torch.zeros_like(batch.mask)
    assert_agrees(*pair(NAMES[1]), lambda f: f(batch.old, batch.new, batch.a, none, mode, config))
    assert_agrees(*pair(NAMES[2]), lambda f: f(batch.a, batch.b, batch.c, none, 0.5, mode))


def test_losses_left_to_verl():
    batch, config = responses(0, shape=(12, 12)), actor_config()
    old, new, mask = batch.old, batch.new, batch.mask
    for call, trained in [
        (lambda f, x: f(old, x, batch.a[0], mask, config=config), new),  # Broadcast along time.
        (lambda f, x: f(old, x, batch.a, mask, "token-mean", config, batch.b[0].exp()), new),
        (lambda f, x: f(old, new, x, mask, config=config), batch.a),
        (lambda f, x: f(old, x, batch.a, mask / 2, config=config), new),
        (lambda f, x: f(old.bfloat16(), x, batch.a, mask, config=config), new.bfloat16()),
    ]:
        assert_agrees(*pair(NAMES[1]), call, trained, served=False)
    for values, clip in [(batch.c.bfloat16(), 0.5), (batch.c, 0.0)]:
        rest = (batch.b, values, mask, clip)
        assert_agrees(*pair(NAMES[2]), lambda f, x, r=rest: f(x, *r), batch.a, served=False)


def test_errors_are_verl_s_own():
    batch = responses(0)
    tensors = (batch.old, batch.new, batch.a, batch.mask)
    with pytest.raises(ValueError, match="Invalid loss_agg_mode"):
        ours.compute_policy_loss_vanilla(*tensors, "mean", actor_config())
    with pytest.raises(AssertionError, match="clip_ratio_c"):
        ours.compute_policy_loss_vanilla(*tensors, config=actor_config(clip_ratio_c=1.0))
    with pytest.raises(AssertionError):
        ours.compute_policy_loss_vanilla(*tensors, config=AlgoConfig())
    with pytest.raises(ValueError, match="required when dp_size > 1"):
        ours.compute_value_loss(*tensors, 0.5, dp_size=2)
    with pytest.raises(NotImplementedError):
        ours.kl_penalty(batch.new, batch.old, "full")


@pytest.mark.parametrize("name", ["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"])
@pytest.mark.parametrize("suffix", ["", "+"])
def test_kl(name, suffix):
    batch, served = responses(0), name + suffix not in ("kl", "k1")
    call = lambda f, leaf: f(leaf, batch.old, name + suffix)  # noqa: E731
    assert_agrees(*pair(NAMES[3]), call, batch.new, served=served)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(7,), (3, 5)])
@pytest.mark.parametrize("autocast", [False, True])
def test_logprobs(dtype, shape, autocast):
    logits, labels = torch.randn(*shape, 301).to(dtype), torch.randint(301, shape)
    with torch.autocast("cpu", enabled=autocast):
        assert_agrees(*pair(NAMES[4]), lambda f, leaf: f(leaf, labels), logits)


def test_several_labels_a_position_get_verl_s_own_error():
    for function in pair(NAMES[4]):
        with pytest.raises(RuntimeError, match="same number of dimensions"):
            function(torch.randn(3, 5, 301), torch.randint(301, (3, 5, 4)))


@pytest.mark.parametrize("overwrite", [True, False])
def test_where_verl_has_flash_attention_logprobs_behave_as_its_kernel_does(monkeypatch, overwrite):
    monkeypatch.setattr(torch_functional, "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE", True)
    leaf, labels = torch.randn(6, 50).bfloat16().requires_grad_(), torch.randint(50, (6,))
    labels[2] = -100
    expected = -torch.nn.functional.cross_entropy(leaf.float(), labels, reduction="none")
    logits = leaf * 1
    found = ours.logprobs_from_logits(logits, labels, inplace_backward=overwrite)
    torch.testing.assert_close(found, expected)
    (gradient,) = torch.autograd.grad(found.sum(), leaf, retain_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), leaf)[0])
    assert torch.equal(logits, gradient if overwrite else leaf)
    if overwrite:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            found.sum().backward()


def test_the_registered_loss_changes_nothing_else():
    expected = verl_steps.step()
    found, seen = with_ops_seen(lambda: verl_steps.step("rlhf_ext"))
    assert seen == {"ppo_loss_training", "loss_backward"}
    torch.testing.assert_close(found, expected)


def test_a_patch_says_so_once_and_can_be_undone(capsys):
    init, expected = ray.init, verl_steps.step()
    ours.patch()
    ours.patch()
    (line,) = capsys.readouterr().err.splitlines()
    said, _, names = line.rpartition(": ")
    assert said == "rlhf_ext: patched verl 0.9.1"
    assert {*NAMES, "FusedLinearForPPO.forward"} <= set(names.split(", "))
    assert verl_steps.patched_names() == NAMES
    found, seen = with_ops_seen(verl_steps.step)
    assert seen >= SERVED
    torch.testing.assert_close(found, expected)

    ours.unpatch()
    assert (verl_steps.patched_names(), ray.init) == ([], init)
    assert theirs.get_policy_loss_fn("rlhf_ext") is ours.compute_policy_loss_vanilla


def test_nothing_is_patched_over_someone_else_s_patch(monkeypatch):
    monkeypatch.setattr(torch_functional, "logprobs_from_logits", lambda *args: None)
    with pytest.raises(RuntimeError, match=r"something else has replaced .*logprobs_from_logits"):
        ours.patch()
    assert verl_steps.patched_names() == []


@pytest.mark.slow
def test_patching_after_ray_has_started_warns(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    with pytest.warns(RuntimeWarning, match=r"before ray\.init"):
        ours.patch()


def test_a_plain_import_of_verl_registers_the_loss_and_patches_nothing():
    done = run_python(
        "-c",
        "import sys, verl; assert 'rlhf_ext' not in sys.modules\n"
        "from verl.trainer.ppo.core_algos import get_policy_loss_fn as find\n"
        "assert 'rlhf_ext' not in sys.modules\n"
        "from tests.integrations import comparing, verl_steps\n"
        "verl_steps.step('rlhf_ext')\n"  # The first call imports the adapter, and runs its probes.
        "seen = comparing.with_ops_seen(lambda: verl_steps.step('rlhf_ext'))[1]\n"
        "print(max(seen), find('vanilla').__module__)",
    )
    assert done.stdout.split()[-2:] == ["ppo_loss_training", theirs.__name__]
    assert "rlhf_ext" not in done.stderr


CHANGED = """
import os
os.environ["VERL_USE_EXTERNAL_PLUGINS"] = "none"
from verl.trainer.ppo import core_algos
core_algos.agg_loss = core_algos.compute_rewards
import _rlhf_ext_hooks.verl_plugin
print(core_algos.kl_penalty.__module__)
try:
    core_algos.get_policy_loss_fn("rlhf_ext")()
except ImportError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_changed_verl_is_not_patched_and_says_why():
    done = run_python("-c", CHANGED, RLHF_EXT_PATCH="1")
    assert theirs.__name__ in done.stdout
    for stream in (done.stdout, done.stderr):
        assert "verl 0.9.1 does not have the compute_policy_loss_vanilla (it raised" in stream


@pytest.mark.slow
def test_an_rlhf_ext_that_does_not_import_is_reported_and_breaks_nothing():
    code = "from verl.trainer.ppo.core_algos import kl_penalty as f; print(f.__module__)"
    done = run_python("-c", code, RLHF_EXT_PATCH="1", RLHF_EXT_CPU="abacus")
    assert theirs.__name__ in done.stdout
    assert "has not patched verl: RLHF_EXT_CPU is 'abacus'" in done.stderr


@pytest.mark.slow
def test_the_variable_alone_warns_if_ray_came_first():
    code = "from tests.integrations.processes import *\nwith local_ray(): import verl"
    assert "Ray's workers may not be" in run_python("-c", code, RLHF_EXT_PATCH="1").stderr


@pytest.mark.slow
@pytest.mark.parametrize("how", ["patch", "environment"])
def test_a_ray_worker_runs_patched(tmp_path, how):
    environment = {"RLHF_EXT_PATCH": "1"} if how == "environment" else {}
    done = run_python("-m", "tests.integrations.verl_job", tmp_path / "out", how, **environment)
    names, found, seen = torch.load(tmp_path / "out")
    assert names == NAMES
    assert set(seen) >= SERVED
    torch.testing.assert_close(found, verl_steps.step())
    assert (done.stdout + done.stderr).count("rlhf_ext: patched") == 1
