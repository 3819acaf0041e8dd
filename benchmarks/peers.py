"""Other libraries as contenders. Each gets its inputs in its own layout before the clock starts."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch
from torch import Tensor

from rlhf_ext._bench.contenders import Contender, running
from rlhf_ext._bench.workloads import LINEAR, Inputs

# A Python loop over more steps than this would take minutes of a GPU's time.
_LONGEST_LOOP_ON_GPU = 1024


def _transitions(inputs: Inputs) -> tuple[Tensor, ...] | None:
    """Converts a scan's inputs to `[N, T]` rewards, values, next values, terminated and done."""
    if inputs.workload.op == "rollout_gae":
        rewards, values, following, terminated, truncated = (x.T.contiguous() for x in inputs.args)
        return rewards, values, following, terminated.bool(), terminated.logical_or(truncated)
    if inputs.workload.op != "gae" or inputs.workload.holes:
        return None
    # Zeroed padding adds nothing to the sums, so no peer has to know of the mask.
    rewards, values = (x * inputs.args[2] for x in inputs.args[:2])
    done = torch.zeros_like(rewards, dtype=torch.bool)
    done[:, -1] = True
    return rewards, values, values.roll(-1, 1), done, done


def _as_ours(inputs: Inputs, *results: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.T if inputs.workload.op == "rollout_gae" else x for x in results)


def _loops(inputs: Inputs, steps: int) -> bool:
    return inputs.device.type == "cpu" or steps <= _LONGEST_LOOP_ON_GPU


def _batched(x: Tensor) -> Tensor:
    """Groups positions into sequences of 128, as on CPU these libraries take one at a time."""
    return x.unflatten(0, (-1, 128)) if len(x) % 128 == 0 else x[None]


def verl(inputs: Inputs) -> Iterator[Contender]:
    from verl.trainer.ppo import core_algos
    from verl.utils import torch_functional
    from verl.workers.config import ActorConfig

    op = inputs.workload.op
    if op == "gae" and _loops(inputs, inputs.workload.shape[1]):
        rewards, values, mask = inputs.args
        arguments = (rewards, values, mask.long(), inputs.options["gamma"], inputs.options["lam"])
        call = functools.partial(core_algos.compute_gae_advantage_return, *arguments)
        yield Contender("verl", call, lambda both: (None, both[1] * mask))  # It always whitens.

    if op == "group_advantages":
        scores = inputs.args[0][:, None]
        ids = torch.arange(len(scores)) // inputs.options["groups"]
        grouped = (scores, torch.ones_like(scores), ids.numpy())
        call = functools.partial(core_algos.compute_grpo_outcome_advantage, *grouped)
        yield Contender("verl", call, lambda both: (both[0][:, 0],))

    def policy_loss(name: str, low: float = 0.2, high: float = 0.2) -> Callable[..., object]:
        clips = {"clip_ratio_low": low, "clip_ratio_high": high, "clip_ratio_c": 1e9}
        config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **clips)
        function = core_algos.get_policy_loss_fn(name)
        return lambda new, old, *rest, **_: function(old, new, *rest, config=config)

    def logprobs(logits: Tensor, tokens: Tensor, _: Tensor) -> Tensor:
        return torch_functional.logprobs_from_logits(
            *map(_batched, (logits, tokens)), False
        ).ravel()

    functions = {
        "ppo_loss": policy_loss("vanilla"),
        "gspo_loss": policy_loss("gspo", *[inputs.options.get("clip", 0)] * 2),
        "cispo_loss": policy_loss("cispo", 1, inputs.options.get("max_ratio", 1) - 1),
        "sapo_loss": policy_loss("sapo"),
        "dppo_loss": policy_loss("dppo_tv"),
        "value_loss": lambda new, old, returns, mask: core_algos.compute_value_loss(
            new, returns, old, mask, 0.2
        )[0],
        "masked_kl": lambda new, old, mask: core_algos.agg_loss(
            core_algos.kl_penalty(new, old, "k3"), mask, "token-mean"
        ),
        "token_logprobs": logprobs,
        "token_logprobs_and_entropy": lambda logits, *rest: (
            logprobs(logits, *rest),
            torch_functional.entropy_from_logits(logits),
        ),
    }
    if op in functions:
        yield running("verl", functions[op], inputs)


def torchrl(inputs: Inputs) -> Iterator[Contender]:
    from torchrl.objectives.value import functional

    if inputs.workload.op == "vtrace" and _loops(inputs, inputs.workload.shape[0]):
        given = (x.T.unsqueeze(-1).contiguous() for x in inputs.args)
        rewards, values, following, log_ratios, terminated, truncated = given
        policies = inputs.options["gamma"], log_ratios, torch.zeros_like(log_ratios)
        steps = values, following, rewards, terminated.logical_or(truncated), terminated.bool()
        call = functools.partial(functional.vtrace_advantage_estimate, *policies, *steps)
        # Its advantages take the next step's value, which these random `next_values` are not.
        yield Contender("TorchRL", call, lambda both: (None, both[1][..., 0].T))
    if not (transitions := _transitions(inputs)):
        return
    rewards, values, following, terminated, done = (x.unsqueeze(-1) for x in transitions)
    arguments = (inputs.options["gamma"], inputs.options["lam"], values, following, rewards, done)
    functions = {}
    if _loops(inputs, rewards.shape[1]):
        functions["TorchRL, loop"] = functional.generalized_advantage_estimate
    functions["TorchRL, vectorised"] = functional.vec_generalized_advantage_estimate
    for name, function in functions.items():
        call = functools.partial(function, *arguments, terminated)
        yield Contender(name, call, lambda both: _as_ours(inputs, *(x[..., 0] for x in both)))


def stable_baselines3(inputs: Inputs) -> Iterator[Contender]:
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    if inputs.device.type != "cpu" or not (transitions := _transitions(inputs)):
        return
    rewards, values, following, terminated, done = (x.T.contiguous() for x in transitions)
    gamma, lam = inputs.options["gamma"], inputs.options["lam"]
    steps, columns = rewards.shape
    buffer = RolloutBuffer(steps, Discrete(2), Discrete(2), "cpu", lam, gamma, columns)
    # It takes the next value from the next step, and whatever differs from that in the reward.
    assumed = torch.cat([values[1:], following[-1:]]) * ~done
    buffer.rewards[:] = rewards + gamma * (following * ~terminated - assumed)
    buffer.values[:], buffer.episode_starts[1:] = values, done[:-1]
    yield Contender(
        "Stable-Baselines3",
        functools.partial(buffer.compute_returns_and_advantage, following[-1], done[-1].numpy()),
        lambda _: _as_ours(
            inputs, *(torch.tensor(x).T for x in (buffer.advantages, buffer.returns))
        ),
    )


def trl(inputs: Inputs) -> Iterator[Contender]:
    from trl.trainer import utils

    def logprobs(logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        given = _batched(logits), _batched(tokens)
        return utils.selective_log_softmax(*given, row_mask=_batched(mask)).ravel()

    def both(logits: Tensor, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        given = _batched(logits), _batched(tokens)
        found = utils.selective_log_softmax_and_entropy(*given, row_mask=_batched(mask))
        return tuple(x.ravel() for x in found)

    functions = {"token_logprobs": logprobs, "token_logprobs_and_entropy": both}
    if inputs.workload.op in functions:
        yield running("TRL", functions[inputs.workload.op], inputs)


def liger_kernel(inputs: Inputs) -> Iterator[Contender]:
    op = inputs.workload.op
    if inputs.device.type != "cuda":
        return
    # On Hopper it has no kernel without its `cutedsl` extra.
    if op in LINEAR[:2] and (torch.cuda.get_device_capability() != (9, 0) or find_spec("cutlass")):
        from liger_kernel.ops.fused_linear_scaled_cross_entropy import (
            LigerFusedLinearScaledCrossEntropyFunction as Function,
        )

        def fused(hidden: Tensor, weight: Tensor, tokens: Tensor, _: Tensor) -> object:
            found = Function.apply(hidden, weight, tokens, return_entropy=op == LINEAR[1])
            return (-found[0], found[1]) if op == LINEAR[1] else -found

        yield running("Liger", fused, inputs)
    if op == "token_logprobs" and not inputs.workload.backward:
        from liger_kernel.ops.grpo_loss import fused_selective_log_softmax

        logits, tokens, _ = inputs.args
        longer = torch.cat([logits, logits[:1]])[None]  # It leaves out the last position.
        call = functools.partial(fused_selective_log_softmax, longer, tokens[None], 1.0)
        yield Contender("Liger", call, lambda found: (found[0],))


def rl_triton(inputs: Inputs) -> Iterator[Contender]:
    if inputs.device.type != "cuda" or inputs.workload.op != "gae":
        return
    from rl_triton.ops.gae import compute_gae

    if transitions := _transitions(inputs):
        rewards, values, _, terminated, _ = transitions
        discounts = {"gamma": inputs.options["gamma"], "lambda_": inputs.options["lam"]}
        call = functools.partial(compute_gae, rewards, values, terminated.float(), **discounts)
        yield Contender("rl-triton", call, lambda advantages: (advantages, None))


# Each is named after the package that it needs.
INSTALLED = [
    peer
    for peer in (verl, torchrl, stable_baselines3, trl, liger_kernel, rl_triton)
    if find_spec(peer.__name__)
]


def contenders(inputs: Inputs) -> list[Contender]:
    """The contenders for `inputs` from all the other libraries that are installed."""
    return [contender for peer in INSTALLED for contender in peer(inputs)]


def versions() -> dict[str, str]:
    """The version of each of the other libraries that is installed."""
    return {peer.__name__: importlib.metadata.version(peer.__name__) for peer in INSTALLED}
