"""The functions that only the patch offers, beside verl's own."""

import numpy
import pytest
import torch
from verl import DataProto
from verl.trainer.ppo import core_algos, ray_trainer, rollout_corr_helper
from verl.utils.experimental import torch_functional as fused

from rlhf_ext.integrations import call_counts
from rlhf_ext.integrations import verl as adapter
from rlhf_ext.integrations._verl.theirs import HOST
from tests.integrations import verl_steps
from tests.integrations.comparing import (
    assert_agrees,
    assert_probes_hold,
    exact_responses,
    responses,
    with_ops_seen,
)
from tests.integrations.test_verl import COUNTS, MODES
from tests.integrations.verl_steps import actor_config

LOSSES = ["gspo", "cispo", "sapo", "dppo_tv", "dppo_kl"]
PROBES = {target.partition(":")[2]: probe for target, probe in HOST.probes.items()}


def pair(name):
    return PROBES[name].ours, PROBES[name].theirs


def assert_patch_agrees(call, trained=None, **options):
    """`call` gives the same whether verl is patched or not."""

    def patched(*leaf):
        adapter.patch()
        try:
            return call(*leaf)
        finally:
            adapter.unpatch()

    assert_agrees(patched, call, lambda f, *leaf: f(*leaf), trained, **options)


def test_the_probes():
    assert len(PROBES) == 14
    assert_probes_hold(PROBES)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("counts", COUNTS)
def test_policy_losses(name, mode, counts):
    batch = exact_responses(torch.int64 if counts else torch.bool)
    clips = {"clip_ratio_low": 0.1, "clip_ratio_high": 0.28, "clip_ratio_c": 1.5, "tau_pos": 0.8}
    config = actor_config(global_batch_info=counts, **clips if counts else {})
    rest = batch.a, batch.mask, mode, config, batch.b.exp() if counts else None
    call = lambda f, leaf: f(batch.old, leaf, *rest)  # noqa: E731
    assert_agrees(*pair(f"compute_policy_loss_{name}"), call, batch.new.clamp(max=-1e-3))


@pytest.mark.parametrize("name", LOSSES)
def test_an_actors_step_with_each_loss(name):
    counted = f"verl.compute_policy_loss_{name}"
    before = call_counts().get(counted, {"served": 0})["served"]
    expected = verl_steps.step(name)
    adapter.patch()
    found = verl_steps.step(name)
    adapter.unpatch()
    assert call_counts()[counted]["served"] == before + 1
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_new_entry_of_the_batchs_info_reaches_verl(monkeypatch):
    def agg_loss(*args, factor, theirs=core_algos.agg_loss, **kwargs):
        return factor * theirs(*args, **kwargs)

    monkeypatch.setattr(core_algos, "agg_loss", agg_loss)
    batch, config = responses(0), actor_config(global_batch_info={"factor": 3})
    found, expected = (
        f(batch.old, batch.new, batch.a, batch.mask, config=config)
        for f in pair("compute_policy_loss_vanilla")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert "it is given factor" in str(call_counts()["verl.compute_policy_loss_vanilla"]["left"])


def test_gspo_past_verls_limit_is_left_to_it():
    batch, config = responses(0), actor_config()
    found, expected = (
        f(batch.old - 12, batch.new, batch.a, batch.mask, config=config)
        for f in pair("compute_policy_loss_gspo")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert "past verl's limit" in str(call_counts()["verl.compute_policy_loss_gspo"]["left"])


@pytest.mark.parametrize(("name", "scaled"), [("grpo", True), ("grpo", False), ("rloo", True)])
def test_group_advantages_as_the_trainer_asks_for_them(name, scaled):
    batch = responses(0, torch.int64)
    uids = numpy.array(list("abcabcabcdde"), dtype=object)  # The last is alone.

    def call():
        tensors = {"token_level_rewards": batch.a.clone(), "response_mask": batch.mask}
        data = DataProto.from_dict(tensors, {"uid": uids})
        options = {"norm_adv_by_std_in_grpo": scaled, "config": {}}
        estimator = core_algos.AdvantageEstimator(name)
        return ray_trainer.compute_advantage(data, estimator, **options).batch.to_dict()

    assert_patch_agrees(call)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("threshold", [2.0, "0.5_2.0"])
@pytest.mark.parametrize("normalize", [False, True])
def test_rollout_correction(level, threshold, normalize):
    batch = exact_responses(torch.int64)
    options = {"rollout_is_threshold": threshold, "rollout_is_batch_normalize": normalize}

    def call():
        correct = rollout_corr_helper.compute_rollout_correction_and_rejection_mask
        sampled = batch.old + batch.a / 4
        weights, *rest = correct(batch.old, sampled, batch.mask, rollout_is=level, **options)
        return weights.batch["rollout_is_weights"], rest

    assert_patch_agrees(call, served=not normalize)


@pytest.mark.parametrize("shape", [(700,), (3, 9)])
@pytest.mark.parametrize("trained", [0, 1])
def test_the_fused_output_layer(shape, trained):
    tensors, ids = [torch.randn(*shape, 16), torch.randn(301, 16) / 4], torch.randint(301, shape)

    def call(leaf):
        given = [leaf if at == trained else x for at, x in enumerate(tensors)]
        return fused.FusedLinearForPPO().forward(*given, ids, temperature=0.7)

    assert_patch_agrees(call, tensors[trained])


def test_where_verl_has_flash_attention_the_layer_ignores_its_label(monkeypatch):
    ours, layer = pair("FusedLinearForPPO.forward")[0], fused.FusedLinearForPPO()
    given = layer, torch.randn(3, 16), torch.randn(301, 16)
    logprobs, entropy = ours(*given, torch.tensor([5, 0, 7]))
    monkeypatch.setattr(fused, "_FLASH_ATTN_CROSS_ENTROPY_AVAILABLE", True)
    found, seen = with_ops_seen(lambda: ours(*given, torch.tensor([5, -100, 7])))
    assert seen
    torch.testing.assert_close(found, (logprobs * torch.tensor([1, 0, 1]), entropy))
