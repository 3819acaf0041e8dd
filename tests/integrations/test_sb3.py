import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy

from rlhf_ext.integrations import sb3 as ours
from tests.integrations.comparing import assert_agrees, with_ops_seen

SPACE = gymnasium.spaces.Discrete(2)


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("shape", [(1, 1), (200, 1), (64, 5), (7, 130)])
@pytest.mark.parametrize(("gamma", "lam"), [(0.99, 0.95), (1, 1), (1.01, 0.5)])
def test_advantages_and_returns(name, shape, gamma, lam):
    random = np.random.default_rng(0)
    rewards, values = random.normal(size=(2, *shape))
    starts, dones = random.random(shape) < 0.1, random.random(shape[1]) < 0.5
    last_values = torch.randn(shape[1], 1)

    def call(cls):
        seen = gymnasium.spaces.Dict({"x": SPACE}) if name.startswith("Dict") else SPACE
        buffer = cls(shape[0], seen, SPACE, "cpu", lam, gamma, shape[1])
        buffer.rewards[:], buffer.values[:], buffer.episode_starts[:] = rewards, values, starts
        buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
        return torch.from_numpy(buffer.advantages), torch.from_numpy(buffer.returns)

    assert_agrees(getattr(ours, name), getattr(buffers, name), call, served=gamma <= 1)


@pytest.mark.slow
def test_ppo_solves_cartpole(tmp_path):
    torch.set_num_threads(1)
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=0),
        rollout_buffer_class=ours.RolloutBuffer,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=0,
        device="cpu",
    ).learn(50_000)
    model.save(tmp_path / "model")
    model = PPO.load(tmp_path / "model", device="cpu")
    assert type(model.rollout_buffer) is ours.RolloutBuffer
    reward, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1), 100)
    assert reward >= gymnasium.spec("CartPole-v1").reward_threshold


def test_ppo_with_dictionary_observations_takes_the_same_step():
    def weights(buffer_class):
        options = {"n_steps": 64, "n_epochs": 1, "seed": 0, "device": "cpu"}
        np.random.seed(0)
        model = PPO(
            "MultiInputPolicy", SimpleMultiObsEnv(), rollout_buffer_class=buffer_class, **options
        )
        return model.learn(64).policy.state_dict()

    found, seen = with_ops_seen(lambda: weights(ours.DictRolloutBuffer))
    assert seen == {"rollout_gae"}
    torch.testing.assert_close(found, weights(buffers.DictRolloutBuffer))
