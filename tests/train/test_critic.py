import warnings

import pytest
import torch

from rlhf_ext._runs import Ranks
from rlhf_ext.train import PPOConfig
from rlhf_ext.train._estimators._critic import Critic, Ridge
from tests.train.toys import PROMPTS, goodness, trainer_of


def fitted(batch, device):
    critic = Critic(8, device)
    ridge = Ridge(critic, Ranks())
    for _ in range(6):
        hidden, returns = batch()
        mask = torch.rand(returns.shape, device=device) < 0.8
        ridge.forget_batch()
        ridge.observe(0, hidden.masked_fill(~mask[..., None], torch.nan), returns, mask)
        ridge.fit(len(returns))
    return critic


def test_the_fit_is_not_thrown_by_features_that_are_huge_or_constant(device):
    def batch():
        x = torch.randn(64, 4, 8, device=device)
        hidden = x * x.new_tensor([100, 0.01, 1, 0, 1, 1, 1, 1]) + x.new_tensor([134, 0] * 4)
        return hidden, 6 + x[..., 0] - x[..., 1]

    critic, (hidden, returns) = fitted(batch, device), batch()
    assert (critic(hidden) - returns).abs().max() < 0.1


def test_noise_is_not_fitted(device):
    def batch():
        return torch.randn(16, 1, 8, device=device), 6 + torch.randn(16, 1, device=device)

    values = fitted(batch, device)(torch.randn(1000, 8, device=device))
    assert values.std() < 0.2
    assert abs(values.mean() - 6) < 0.4


def run(critic):
    def near_six(prompts, responses):
        return [6 + score / 4 for score in goodness(prompts, responses)]

    settings = {"steps": 4, "batch_size": 64, "max_response_tokens": 8, "cut_off": "bootstrap"}
    return list(trainer_of(reward=near_six, critic=critic, **settings).train(PROMPTS))


def test_the_default_critic_pays_a_cut_off_response_its_worth_from_the_first_step():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for metrics in run("ridge"):
            assert metrics["cut_off"] > 0.1
            assert metrics["mean_value"] == pytest.approx(6, abs=0.3)
            assert metrics["mean_return"] == pytest.approx(6, abs=0.3)


def test_the_default_critic_follows_a_reward_that_jumps():
    level = iter([6, 6, 20])

    def reward(prompts, _):
        return [next(level)] * len(prompts)

    settings = {"steps": 3, "batch_size": 64, "max_response_tokens": 8, "cut_off": "bootstrap"}
    trainer = trainer_of(reward=reward, beta=0, target_kl=None, **settings)
    for _ in range(2):
        trainer.update(trainer.rollout(PROMPTS * 16))
    rollout = trainer.rollout(PROMPTS * 16)
    paid = rollout.final_values[[stop == "length" for stop in rollout.stops]]
    assert paid.tolist() == pytest.approx([20] * len(paid), abs=0.1) != []


def test_bootstrapping_from_a_critic_that_is_far_off_is_warned_of():
    with pytest.warns(UserWarning, match="The critic is far off"):
        assert run("paper")[-1]["mean_value"] < 0.1


def test_the_papers_critic_is_in_its_presets_and_has_the_clip():
    assert {PPOConfig.preset(name).critic for name in ("sentiment", "tldr")} == {"paper"}
    with pytest.warns(UserWarning, match='need critic="paper"'):
        PPOConfig(value_clip=1)
