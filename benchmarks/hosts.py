"""Each adapter beside its host's own code, on CPU. Run in the venv that has the host."""

import argparse
import functools
import importlib
import importlib.metadata
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.recording import machine
from benchmarks.suite import GPT2
from rlhf_ext._bench import results
from rlhf_ext._bench.clocks import Clock
from rlhf_ext._bench.workloads import Inputs, Workload
from tests.integrations.processes import RAY_ON_LOOPBACK, local_ray

CPU, TURNS = torch.device("cpu"), 9
BATCH, MICRO_BATCH, LOGITS = (256, 4096), (16, 4096), (8, 128, GPT2)
Row = dict[str, Any]


def compare(what: str, shape: tuple[int, ...], call: Callable[[Any], Any], *functions: Any) -> Row:
    """Checks that our function and the trainer's agree, then times `call` on each, in turns."""
    calls = [functools.partial(call, function) for function in functions]
    torch.testing.assert_close(*(run() for run in calls), rtol=1e-4, atol=1e-4)
    clock = Clock(CPU)
    expected = [clock.once(run) for run in calls]
    turns = [list(map(clock.whole_call, calls, expected)) for _ in range(TURNS)]
    ours, theirs = (round(1e6 * statistics.median(side), 1) for side in zip(*turns, strict=True))
    threads = torch.get_num_threads()
    return {"what": what, "shape": shape, "threads": threads, "ours_us": ours, "theirs_us": theirs}


def _tokens(shape: tuple[int, int], mask_dtype: str = "bool") -> tuple[Tensor, ...]:
    return Inputs(Workload("ppo_loss", shape, mask_dtype=mask_dtype), CPU).args


def _backward(run: Callable[[Any, Tensor], Any], x: Tensor) -> Callable[[Any], Any]:
    leaf = x.detach().requires_grad_()

    def call(function: Any) -> Any:
        result = run(function, leaf)
        result = result[0] if isinstance(result, tuple) else result
        return result, torch.autograd.grad(result.sum(), leaf)

    return call


def _logprobs(name: str, *functions: Any) -> Row:
    logits, labels = 3 * torch.randn(LOGITS), torch.randint(GPT2, LOGITS[:2])
    call = _backward(lambda f, x: f(x, labels), logits)
    return compare(f"`{name}`, with backward", LOGITS, call, *functions)


def _verl_advantages() -> Row:
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import compute_advantage

    from rlhf_ext.integrations import verl as adapter

    rewards, values, _, mask = _tokens(BATCH, "int64")
    tensors = {"token_level_rewards": rewards, "values": values.bfloat16(), "response_mask": mask}
    data, clock = DataProto.from_dict(tensors), Clock(CPU)

    def run() -> None:
        compute_advantage(data, "gae", 1.0, 1.0, config={})

    seconds: dict[Any, list[float]] = {adapter.unpatch: [], adapter.patch: []}
    for _ in range(TURNS):
        found = []
        for switch, taken in seconds.items():
            switch()
            taken.append(clock.once(run))
            found.append([data.batch[key][mask.bool()] for key in ("advantages", "returns")])
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
    theirs, ours = (round(1e6 * statistics.median(taken), 1) for taken in seconds.values())
    what, threads = "`compute_advantage`, in a Ray worker", torch.get_num_threads()
    return {"what": what, "shape": BATCH, "threads": threads, "ours_us": ours, "theirs_us": theirs}


def verl(ours: Any) -> Iterator[Row]:
    import ray
    from verl.trainer.ppo import core_algos as theirs
    from verl.utils import torch_functional
    from verl.workers.config import ActorConfig

    ours.patch()
    with local_ray():
        yield ray.get(ray.remote(_verl_advantages).remote())
    ours.unpatch()

    a, b, c, mask = _tokens(MICRO_BATCH)
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True)
    for name, run in {
        "compute_policy_loss_vanilla": lambda f, x: f(b, x, c, mask, config=config),
        "compute_value_loss": lambda f, x: f(x, b, c, mask, 0.2),
        "kl_penalty": lambda f, x: f(x, b, "low_var_kl"),
    }.items():
        functions = (getattr(side, name) for side in (ours, theirs))
        yield compare(f"`{name}`, with backward", MICRO_BATCH, _backward(run, a), *functions)
    name = "logprobs_from_logits"
    yield _logprobs(name, getattr(ours, name), getattr(torch_functional, name))
    yield from _verl_patch(config)


def _verl_patch(config: Any) -> Iterator[Row]:
    """The functions that only the patch offers."""
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    from rlhf_ext.integrations._verl.theirs import HOST

    def both(name: str) -> tuple[Any, Any]:
        (probe,) = (p for target, p in HOST.probes.items() if target.endswith(f":{name}"))
        return probe.ours, probe.theirs

    a, b, c, mask = _tokens(MICRO_BATCH)
    for name in (f"compute_policy_loss_{kind}" for kind in ("gspo", "cispo", "sapo", "dppo_tv")):
        call = _backward(lambda f, x: f(b, x, c, mask, config=config), a)
        yield compare(f"`{name}`, with backward", MICRO_BATCH, call, *both(name))
    name = "compute_rollout_correction_weights"
    yield compare(f"`{name}`", MICRO_BATCH, lambda f: f(a - b, mask), *both(name))

    rewards, _, _, responses = _tokens(BATCH, "int64")
    name, ids = "compute_grpo_outcome_advantage", [str(row // 8) for row in range(BATCH[0])]
    yield compare(f"`{name}`", BATCH, lambda f: f(rewards, responses, ids), *both(name))

    hidden, weight = torch.randn(*LOGITS[:2], 768), (torch.randn(GPT2, 768) / 28).requires_grad_()
    layer, labels = FusedLinearForPPO(), torch.randint(GPT2, LOGITS[:2])

    def fused(function: Any) -> Any:
        logprobs, _ = function(layer, leaf := hidden.detach().requires_grad_(), weight, labels)
        return logprobs, torch.autograd.grad(logprobs.sum(), (leaf, weight))

    what = "`FusedLinearForPPO` of width 768, with backward"
    yield compare(what, LOGITS, fused, *both("FusedLinearForPPO.forward"))


def openrlhf(ours: Any) -> Iterator[Row]:
    from openrlhf.models import loss, utils
    from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker

    name, (a, b, c, mask) = "get_advantages_and_returns", _tokens(MICRO_BATCH)
    functions = getattr(ours, name), functools.partial(getattr(RemoteExperienceMaker, name), None)
    yield compare(f"`{name}`", MICRO_BATCH, lambda f: f(a, b, mask, 1.0, 1.0), *functions)
    for name in ("PolicyLoss", "ValueLoss"):
        modules = (getattr(side, name)(0.2) for side in (ours, loss))
        call = _backward(lambda f, x: f(x, b, c, mask), a)
        yield compare(f"`{name}`, with backward", MICRO_BATCH, call, *modules)
    modules = (side.PolicyLoss(policy_loss_type="gspo") for side in (ours, loss))
    call = _backward(lambda f, x: f(x, b, c, mask), a)
    yield compare("`PolicyLoss` with GSPO, with backward", MICRO_BATCH, call, *modules)
    call = _backward(lambda f, x: f(x, b, kl_estimator="k3"), a)
    functions = ours.compute_approx_kl, utils.compute_approx_kl
    yield compare("`compute_approx_kl`, with backward", MICRO_BATCH, call, *functions)
    yield _logprobs(
        "log_probs_from_logits", ours.log_probs_from_logits, utils.log_probs_from_logits
    )


def trl(ours: Any) -> Iterator[Row]:
    from trl.trainer import utils

    yield _logprobs(
        "selective_log_softmax", ours.selective_log_softmax, utils.selective_log_softmax
    )
    logits, functions = (
        3 * torch.randn(LOGITS),
        (ours.entropy_from_logits, utils.entropy_from_logits),
    )
    yield compare("`entropy_from_logits`", LOGITS, lambda f: f(logits), *functions)


def torchrl(ours: Any) -> Iterator[Row]:
    from tensordict import TensorDict
    from torchrl.objectives.value import GAE

    shape = (64, 2048)
    reward, value, following, terminated, truncated = (
        x.unsqueeze(-1) for x in Inputs(Workload("rollout_gae", shape), CPU).args
    )
    flags = {"done": terminated | truncated, "terminated": terminated}
    after = {"reward": reward, "state_value": following, **flags}
    data = TensorDict({"state_value": value, "next": after}, shape)
    for what, options in {"`GAE`": {}, "`GAE(vectorized=True)`": {"vectorized": True}}.items():
        modules = (
            c(gamma=0.99, lmbda=0.95, value_network=None, **options) for c in (ours.GAE, GAE)
        )
        yield compare(what, shape, lambda module: module(data)["advantage"], *modules)

    def differentiated(module: Any, leaf: Tensor) -> Tensor:
        return module(data.copy().set("state_value", leaf))["advantage"]

    settings = {"gamma": 0.99, "lmbda": 0.95, "value_network": None, "differentiable": True}
    modules = (c(**settings) for c in (ours.GAE, GAE))
    what = "`GAE(differentiable=True)`, with backward"
    yield compare(what, shape, _backward(differentiated, value), *modules)

    probe, steps = (
        ours._HOST.probes[f"{ours._FUNCTIONAL}:vtrace_advantage_estimate"],
        (value, following, reward, *flags.values()),
    )
    call = lambda f: f(0.99, *(-x.abs() for x in (value, reward)), *steps)  # noqa: E731
    yield compare("`VTrace`'s estimate", shape, call, probe.ours, probe.theirs)


def sb3(ours: Any) -> Iterator[Row]:
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    shape = (2048, 8)
    rewards, values, following, starts, dones = Inputs(Workload("rollout_gae", shape), CPU).args

    def filled(cls: Any) -> Any:
        buffer = cls(shape[0], Discrete(2), Discrete(2), "cpu", 0.95, 0.99, shape[1])
        buffer.rewards[:], buffer.values[:], buffer.episode_starts[:] = rewards, values, starts
        return buffer

    def call(buffer: Any) -> Any:
        buffer.compute_returns_and_advantage(following[0], dones[0].numpy())
        return buffer.advantages

    buffers = map(filled, (ours.RolloutBuffer, RolloutBuffer))
    yield compare("`compute_returns_and_advantage`", shape, call, *buffers)


def rsl_rl(ours: Any) -> Iterator[Row]:
    from rsl_rl.algorithms import PPO
    from rsl_rl.models import MLPModel
    from rsl_rl.storage import RolloutStorage
    from tensordict import TensorDict

    steps, envs = shape = (24, 4096)
    rewards, values, _, dones, _ = Inputs(Workload("rollout_gae", shape), CPU).args
    obs = TensorDict({"policy": torch.randn(envs, 4)}, envs)
    storage = RolloutStorage("rl", envs, steps, obs, [1], "cpu")
    storage.rewards[..., 0], storage.values[..., 0], storage.dones[..., 0] = rewards, values, dones
    # A tiny critic, as both sides run it once.
    critic = MLPModel(obs, {"critic": ["policy"]}, "critic", 1, [4])
    settings = {"gamma": 0.99, "lam": 0.95, "normalize_advantage_per_mini_batch": False}
    algorithm = SimpleNamespace(storage=storage, critic=critic, **settings)

    @torch.no_grad()
    def call(cls: Any) -> Tensor:
        cls.compute_returns(algorithm, obs)
        return storage.advantages

    yield compare("`compute_returns`", shape, call, ours.PPO, PPO)


HOSTS = {host.__name__: host for host in (verl, openrlhf, trl, torchrl, sb3, rsl_rl)}
DISTRIBUTIONS = {"sb3": "stable-baselines3", "rsl_rl": "rsl-rl-lib"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", nargs="+", choices=HOSTS)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()
    os.environ.update(RAY_ON_LOOPBACK)
    torch.manual_seed(0)

    rows = []
    for host in args.hosts:
        version = importlib.metadata.version(DISTRIBUTIONS.get(host, host))
        for row in HOSTS[host](importlib.import_module(f"rlhf_ext.integrations.{host}")):
            rows.append({"host": host, "version": version, **row})
            print(rows[-1], flush=True)
    if args.results:
        results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
