import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from torch import nn
from torchrl.envs import GymEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE as TheirGAE
from torchrl.objectives.value import VTrace as TheirVTrace

from rlhf_ext.integrations import call_counts
from rlhf_ext.integrations.torchrl import _HOST, GAE, VTrace
from tests.integrations.comparing import assert_agrees, assert_probes_hold, with_ops_seen

KEYS = ("advantage", "value_target")


def rollout(shape, dtype=torch.float32, width=1):
    torch.manual_seed(0)
    rewards, values, next_values = torch.randn(3, *shape, width).to(dtype)
    terminated, truncated = torch.rand(2, *shape, width) < 0.1
    following = {
        "reward": rewards,
        "state_value": next_values,
        "observation": torch.randn(*shape, 3),
        "done": terminated | truncated,
        "terminated": terminated,
        "truncated": truncated,
    }
    now = {"state_value": values, "observation": torch.randn(*shape, 3)}
    return TensorDict({**now, "next": following}, shape)


def estimating(data, network=None, **options):
    def call(cls):
        module = cls(gamma=0.99, lmbda=0.95, value_network=network, **options)
        return module(data.clone()).select(*KEYS).to_dict()

    return call


@pytest.mark.parametrize(
    "options",
    [{}, {"vectorized": True}, {"average_gae": True}, {"auto_reset_env": True}, {"time_dim": 0}],
)
@pytest.mark.parametrize(("shape", "width"), [((50,), 1), ((4, 50), 1), ((2, 3, 20), 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_advantages(options, shape, width, dtype):
    assert_agrees(GAE, TheirGAE, estimating(rollout(shape, dtype, width), **options))


@pytest.mark.parametrize("shifted", [False, True])
def test_with_a_value_network(shifted):
    data = rollout((4, 30))
    critic = ValueOperator(nn.Linear(3, 1), in_keys=["observation"])
    assert_agrees(GAE, TheirGAE, estimating(data, critic, shifted=shifted))


def test_terminated_without_done_and_the_other_entry_points():
    data = rollout((4, 30))
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": None}
    assert_agrees(GAE, TheirGAE, lambda cls: cls(**options).value_estimate(data.clone()))
    data["next", "done"] = data["next", "truncated"]
    assert_agrees(GAE, TheirGAE, estimating(data))
    assert_agrees(
        GAE, TheirGAE, lambda c: pickle.loads(pickle.dumps(c(**options)))(data.clone())["advantage"]
    )

    critic = ValueOperator(nn.Linear(3, 1), in_keys=["observation"])
    flat = {"_".join(["next", key]): x for key, x in data["next"].items() if key != "state_value"}
    flat = {key: x for key, x in flat.items() if key != "next_truncated"}
    options["value_network"] = critic
    assert_agrees(GAE, TheirGAE, lambda c: c(**options)(observation=data["observation"], **flat))


def test_16_bits_are_left_to_torchrl():
    assert_agrees(GAE, TheirGAE, estimating(rollout((4, 30), torch.bfloat16)), served=False)


@pytest.mark.parametrize("key", ["state_value", ("next", "state_value"), ("next", "reward")])
@pytest.mark.parametrize("vectorized", [False, True])
def test_gradients(key, vectorized):
    data, options = rollout((4, 30)), {"differentiable": True, "vectorized": vectorized}
    call = lambda cls, leaf: estimating(data.clone().set(key, leaf), **options)(cls)  # noqa: E731
    assert_agrees(GAE, TheirGAE, call, data[key])


@pytest.mark.parametrize("options", [{}, {"vectorized": False}, {"time_dim": 0}])
def test_a_discount_for_each_step(options):
    data = rollout((4, 30))
    data["steps_to_next_obs"] = torch.randint(1, 4, (4, 30, 1))
    assert_agrees(GAE, TheirGAE, estimating(data, **options))


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("options", [{}, {"rho_thresh": 2.0, "c_thresh": 0.7, "time_dim": 0}])
def test_vtrace(differentiable, options):
    data, critic = rollout((4, 30)), ValueOperator(nn.Linear(3, 1), in_keys=["observation"])
    actor = ProbabilisticActor(
        TensorDictModule(nn.Linear(3, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=OneHotCategorical,
        default_interaction_type=InteractionType.RANDOM,
        return_log_prob=True,
    )
    with torch.no_grad():
        actor(data)["action_log_prob"] += torch.randn(4, 30)
    networks = {"actor_network": actor, "value_network": critic}

    def call(cls, *reward):
        module = cls(gamma=0.99, differentiable=differentiable, **networks, **options)
        module.set_keys(sample_log_prob="action_log_prob")
        given = data.clone().set(("next", "reward"), *reward or [data["next", "reward"]])
        torch.manual_seed(0)
        return module(given).select(*KEYS).to_dict()

    assert_agrees(VTrace, TheirVTrace, call, data["next", "reward"] if differentiable else None)


def test_the_probes():
    assert_probes_hold(_HOST.probes)


@pytest.mark.slow
def test_it_compiles():
    data, module = rollout((2, 5)), GAE(gamma=0.99, lmbda=0.95, value_network=None)
    compiled = torch.compile(module, backend="eager")
    torch.testing.assert_close(compiled(data.clone())["advantage"], module(data)["advantage"])
    assert call_counts()["torchrl.GAE.forward"]["left"] == {"it runs under torch.compile": 0}


@pytest.mark.slow
def test_ppo_learns_cartpole_with_it():
    def network(outputs):
        return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, outputs))

    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    actor = ProbabilisticActor(
        TensorDictModule(network(2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=OneHotCategorical,
        default_interaction_type=InteractionType.RANDOM,
        return_log_prob=True,
    )
    critic = ValueOperator(network(1), in_keys=["observation"])
    estimator = GAE(gamma=0.98, lmbda=0.9, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
    optimizer, episodes = torch.optim.Adam(loss.parameters(), 0.01), []
    for _ in range(10):
        with torch.no_grad():
            data = env.rollout(600, actor, break_when_any_done=False)
        episodes.append(data["next", "done"].sum().item())
        assert with_ops_seen(lambda batch=data: estimator(batch))[1] == {"rollout_gae"}
        for _ in range(10):
            terms = loss(data)
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"]).backward()
            optimizer.step()
    assert 2 * episodes[-1] < episodes[0]
