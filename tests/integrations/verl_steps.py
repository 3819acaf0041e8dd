"""verl's own steps around the five functions, as its trainer and workers call them."""

import torch
from tensordict import TensorDict
from verl import DataProto
from verl.trainer.ppo import core_algos, ray_trainer
from verl.utils import tensordict_utils
from verl.workers.config import ActorConfig, CriticConfig, PolicyLossConfig
from verl.workers.utils import losses

from tests.integrations.comparing import responses


def actor_config(**options):
    return ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **options)


def advantage_step(shape):
    batch = responses(0, torch.int64, shape)
    tensors = {"token_level_rewards": batch.a, "values": batch.b, "response_mask": batch.mask}
    data = DataProto.from_dict(tensors)
    return batch, lambda: ray_trainer.compute_advantage(data, "gae", 1.0, 0.95, config={}).batch


def step(loss_mode="vanilla"):
    """Advantages, then both losses with their gradients and metrics, by name."""
    batch, advantages = advantage_step((12, 37))
    targets = advantages()
    rows, length = batch.a.shape
    tensors = {
        "prompts": torch.zeros(rows, 2),
        "responses": torch.zeros(rows, length),
        "attention_mask": torch.ones(rows, 2 + length, dtype=torch.int64),
        "old_log_probs": batch.old,
        "ref_log_prob": batch.old + batch.c,
        **{name: targets[name] for name in ("advantages", "returns", "values", "response_mask")},
    }
    data = TensorDict(tensors, batch_size=rows)
    tensordict_utils.assign_non_tensor(data, dp_size=2, batch_num_tokens=500, global_batch_size=24)

    def packed(x):
        return torch.nn.functional.pad(x, (1, 1)).flatten().requires_grad_()

    outputs = {
        "log_probs": packed(batch.new.clamp(max=-1e-3)),
        "entropy": packed(batch.c),
        "values": packed(batch.c),
    }
    actor = actor_config(
        use_kl_loss=True, entropy_coeff=0.01, policy_loss=PolicyLossConfig(loss_mode=loss_mode)
    )
    actor_loss, metrics = losses.ppo_loss(actor, outputs, data)
    critic = CriticConfig(strategy="fsdp", use_dynamic_bsz=True)
    critic_loss, critic_metrics = losses.value_loss(critic, outputs, data)
    (actor_loss + critic_loss).backward()

    found = {name: targets[name][batch.keep] for name in ("advantages", "returns")}
    found |= {name: x.grad for name, x in outputs.items()}
    for name, metric in (metrics | critic_metrics).items():
        value = metric.aggregate() if hasattr(metric, "aggregate") else metric
        found[name] = torch.tensor(value, dtype=torch.float32)  # As it was computed.
    return found


def patched_names():
    from verl.utils import torch_functional

    functions = [
        core_algos.compute_gae_advantage_return,
        core_algos.get_policy_loss_fn("vanilla"),
        losses.compute_value_loss,
        losses.kl_penalty,
        torch_functional.logprobs_from_logits,
    ]
    return [f.__name__ for f in functions if f.__module__.startswith("rlhf_ext")]
