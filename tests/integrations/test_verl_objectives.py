"""The ops beside verl's own objectives, group advantages and rollout correction."""

import pytest
import torch
from verl.trainer.ppo import core_algos, rollout_corr_helper

import rlhf_ext
from tests.integrations.comparing import assert_agrees, exact_responses
from tests.integrations.verl_steps import actor_config

CLIPS = {"clip": 0.1, "clip_high": 0.15}
OBJECTIVES = {
    "gspo": (rlhf_ext.gspo_loss, CLIPS),
    "cispo": (rlhf_ext.cispo_loss, {"min_ratio": 0.9, "max_ratio": 1.15}),
    "sapo": (rlhf_ext.sapo_loss, {}),
    "dppo_tv": (rlhf_ext.dppo_loss, CLIPS | {"max_ratio": 3.0}),
    "dppo_kl": (rlhf_ext.dppo_loss, CLIPS | {"max_ratio": 3.0, "divergence": "kl"}),
}


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_objectives(name, mode, per_row, weighted):
    batch = exact_responses()
    advantages = batch.a[:, :1].expand_as(batch.a) if per_row else batch.a
    weights = batch.b.exp() if weighted else None
    config = actor_config(clip_ratio_low=0.1, clip_ratio_high=0.15, clip_ratio_c=3.0)

    def theirs(new):
        function = core_algos.get_policy_loss_fn(name)
        loss, metrics = function(batch.old, new, advantages, batch.mask, mode, config, weights)
        return loss, metrics["actor/pg_clipfrac"]

    def ours(new):
        op, options = OBJECTIVES[name]
        options = options | ({} if name == "sapo" else {"reduction": mode.replace("-", "_")})
        given = advantages[:, 0] if per_row else advantages
        loss, stats = op(new, batch.old, given, batch.mask, weights=weights, **options)
        return loss, stats["clip_fraction"].item()

    assert_agrees(ours, theirs, lambda f, leaf: f(leaf), batch.new.clamp(max=-1e-3))


@pytest.mark.parametrize(
    ("name", "extra", "options"),
    [
        ("grpo", {}, {}),
        ("grpo", {"norm_adv_by_std_in_grpo": False}, {"scale": "none"}),
        ("rloo", {}, {"baseline": "leave_one_out", "scale": "none"}),
    ],
)
def test_group_advantages(name, extra, options):
    torch.manual_seed(0)
    scores, ids = torch.randn(200), torch.randint(20, (200,))
    ids[0] = -1
    given = scores[:, None].clone(), torch.ones(200, 1), ids.numpy()
    expected = core_algos.get_adv_estimator_fn(name)(*given, **extra)[0][:, 0]
    found = rlhf_ext.group_advantages(scores, ids, **options)
    torch.testing.assert_close(found[1:], expected[1:])
    # They differ on a group of one.
    assert found[0] == 0
    torch.testing.assert_close(expected[0], scores[0])


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("threshold", "options"), [(2.0, {}), ("0.5_2.0", {"min_ratio": 0.5, "outside": "drop"})]
)
def test_importance_weights(level, threshold, options):
    batch = exact_responses()
    new = batch.old + (batch.new - batch.old) / (4 if level == "sequence" else 1)
    correct = rollout_corr_helper.compute_rollout_correction_weights
    expected, _ = correct(new - batch.old, batch.mask, level, threshold)
    given = new, batch.old, batch.mask
    found, stats = rlhf_ext.importance_weights(*given, level=level, max_ratio=2.0, **options)
    assert 0 < stats["outside_fraction"] < 1
    torch.testing.assert_close(found, expected)
