"""Training in bfloat16, on a model whose logits lie near -100 as GPT-2's do."""

import copy

import pytest
import torch

from tests.train import toys
from tests.train.toys import PROMPTS, trainer_of


def far_from_0(device="cpu"):
    model = toys.model(0.2)
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 200
        model.lm_head.weight[:, 0] = -0.5
    return model.to(device)


@pytest.mark.parametrize("objective", ["ppo", "gspo", "cispo", "sapo", "dppo"])
def test_unchanged_weights_have_a_ratio_of_exactly_1(device, objective):
    settings = {"bf16": True, "epochs": 1, "micro_batch_size": 5, "max_response_tokens": 6}
    metrics = next(trainer_of(far_from_0(device), objective=objective, **settings).train(PROMPTS))
    assert metrics["clip_fraction"] == metrics["approx_kl"] == 0
    assert metrics["sampler_gap"] < 0.03
    assert abs(metrics["kl"]) < 0.05


@pytest.mark.parametrize("head", ["plain", "hooked", "bfloat16", "under autocast"])
def test_the_sampler_draws_from_logits_that_were_not_rounded(device, head):
    model = far_from_0(device)
    if head == "hooked":  # The fused layer cannot stand in for it.
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + 1)
    exact = trainer_of(copy.deepcopy(model))._models.policy
    settings = {"lora_rank": 1} if head == "bfloat16" else {"bf16": head != "under autocast"}
    with torch.autocast(device.type, torch.bfloat16, enabled=head == "under autocast"):
        rollout = trainer_of(model.bfloat16() if head == "bfloat16" else model, **settings).rollout(
            PROMPTS * 4
        )
    errors = rollout.logprobs - exact.logprobs(rollout._episodes)
    assert 0 < errors[rollout.mask].square().mean().sqrt() < 0.03


def test_the_samplers_gap_is_measured():
    trainer = trainer_of(epochs=2, learning_rate=0.01)
    rollout = trainer.rollout(PROMPTS)
    rollout._as_made._sampler_logprobs.sub_(0.25 * rollout.mask)
    assert trainer.update(rollout)["sampler_gap"] == pytest.approx(0.25, abs=1e-5)


def test_an_older_rollout_is_held_to_the_policy_that_sampled_it():
    trainer = trainer_of(epochs=1, learning_rate=0.05)
    first, second = (trainer.rollout(PROMPTS * 4) for _ in range(2))
    assert trainer.update(first)["approx_kl"] == 0
    assert trainer.update(second)["approx_kl"] > 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trained", ["all", "some", "a new adapter", "its own adapter"])
@pytest.mark.mostly_slow
def test_what_is_trained_is_float32(dtype, trained):
    from peft import LoraConfig

    model = toys.of_family("llama").to(dtype)
    if trained == "some":
        model.model.embed_tokens.requires_grad_(False)
    if trained == "its own adapter":
        model.add_adapter(LoraConfig(r=2, init_lora_weights=False))
        model.to(dtype)
    rank = 2 if trained == "a new adapter" else None
    trainer = trainer_of(model, steps=2, learning_rate=1e-6, lora_rank=rank)
    before = toys.weights_of(trainer)
    assert abs(next(iter(list(trainer.train(PROMPTS))))["kl"]) < 0.1
    for name, weight in toys.weights_of(trainer).items():
        assert weight.dtype == torch.float32
        assert "lora_A" in name or (weight != before[name]).float().mean() > 0.5, name
    if "adapter" in trained:
        assert model.lm_head.weight.dtype == dtype
