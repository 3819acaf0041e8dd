import pytest
import torch
from rsl_rl.algorithms import PPO as TheirPPO
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from rlhf_ext.integrations.rsl_rl import PPO
from tests.integrations.comparing import assert_agrees, with_ops_seen

NAMES = {PPO: "rlhf_ext.integrations.rsl_rl:PPO", TheirPPO: "PPO"}


class Homing(VecEnv):
    """A point is paid for being near 0. It fails beyond 2, and times out after 10 steps."""

    num_envs, num_actions, max_episode_length, device, cfg = 70, 1, 10, "cpu", None

    def __init__(self):
        self.x = torch.randn(self.num_envs)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.rewards = []

    def get_observations(self):
        return TensorDict({"policy": self.x.unsqueeze(1)}, self.num_envs)

    def step(self, actions):
        x, steps = self.x + 0.3 * actions[:, 0], self.episode_length_buf + 1
        rewards, time_outs = 1 - x.abs(), steps >= self.max_episode_length
        dones = time_outs | (x.abs() > 2)
        self.x = torch.where(dones, torch.randn_like(x), x)
        self.episode_length_buf = steps.masked_fill(dones, 0)
        self.rewards.append(rewards.mean().item())
        return self.get_observations(), rewards, dones.long(), {"time_outs": time_outs}


def runner(cls, model="MLPModel", **options):
    torch.manual_seed(0)
    gaussian = {"class_name": "GaussianDistribution"}
    network = {"class_name": model, "hidden_dims": [16]}
    network |= {"rnn_hidden_dim": 8} if model == "RNNModel" else {}
    config = {
        "algorithm": {"class_name": NAMES[cls], **options},
        "actor": {**network, "distribution_cfg": gaussian},
        "critic": network,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "num_steps_per_env": 24,
        "save_interval": 100,
    }
    return OnPolicyRunner(Homing(), config)


@pytest.mark.parametrize("model", ["MLPModel", "RNNModel"])
@pytest.mark.parametrize(
    "options", [{}, {"normalize_advantage_per_mini_batch": True, "lam": 1.0}, {"gamma": 1.01}]
)
def test_returns_advantages_and_the_critic_s_memory(model, options):
    def call(cls):
        made, found = runner(cls, model, **options), []
        assert type(made.alg) is cls
        compute = made.alg.compute_returns

        def record(obs):
            compute(obs)
            storage, memory = made.alg.storage, made.alg.critic.get_hidden_state() or ()
            found.extend(x.clone() for x in (storage.returns, storage.advantages, *memory))

        made.alg.compute_returns = record
        made.learn(1)
        return found

    assert_agrees(PPO, TheirPPO, call, served="gamma" not in options)


@pytest.mark.slow
def test_it_learns():
    made = runner(PPO, learning_rate=0.01)
    assert with_ops_seen(lambda: made.learn(1))[1] == {"rollout_gae"}
    made.learn(14)
    first, last = (sum(part) / 24 for part in (made.env.rewards[:24], made.env.rewards[-24:]))
    assert last > first + 0.3
