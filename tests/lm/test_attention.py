"""No forward pass of the trainer may use cuDNN's attention, whose backward can give NaN."""

import json

import pytest
import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from transformers import GPT2Config, GPT2LMHeadModel

from rlhf_ext._cli import main
from tests.train import toys
from tests.train.toys import PROMPTS, trainer_of


@pytest.fixture
def cudnn_allowed(monkeypatch):
    """Whether cuDNN could have been chosen, for each call of attention."""
    attend, calls = functional.scaled_dot_product_attention, []

    def noting(*args, **kwargs):
        calls.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", noting)
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield calls
    assert torch.backends.cuda.cudnn_sdp_enabled(), "the caller's choice must come back"
    torch.backends.cuda.enable_cudnn_sdp(before)


def test_sampling_training_and_recomputation(cudnn_allowed):
    list(trainer_of(steps=1, gradient_checkpointing=True).train(PROMPTS))
    assert set(cudnn_allowed) == {False}


@pytest.mark.parametrize(
    ("command", "flag", "row"),
    [
        ("sft", "--data", {"completion": "good cat"}),
        ("train-reward", "--labels", {"chosen": "good cat", "rejected": "bad cat"}),
    ],
)
def test_the_other_commands(cudnn_allowed, tmp_path, command, flag, row):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"prompt": p, **row}) + "\n" for p in PROMPTS))
    model = toys.save(tmp_path / "toy", toys.model(0.2))
    flags = [f"--model={model}", f"{flag}={data}", f"--out={tmp_path}/run"]
    flags += ["--stop-strings=."] * (command == "train-reward")
    assert main([command, *flags, "--gradient-checkpointing"]) == 0
    assert set(cudnn_allowed) == {False}


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_a_left_padded_batch_of_length_64_in_bfloat16(recompute):
    config = GPT2Config(vocab_size=len(toys.WORDS), n_embd=128, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config).cuda()
    # The fault needs attention scores below -89, as real models have in some heads.
    bias = model.transformer.h[0].attn.c_attn.bias.detach()
    bias[0], bias[128] = 32, -32
    settings = {"max_response_tokens": 5, "stop_at_eos": False, "cut_off": "score"}
    trainer = trainer_of(model, bf16=True, gradient_checkpointing=recompute, **settings)
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        rollout = trainer.rollout(["the " * 60, "cat " * 50, "a dog"])  # 60 + 5 - 1 positions.
        metrics = trainer.update(rollout)
    assert 0 < metrics["gradient_norm"] < torch.inf
    names = {event.name for event in profiled.events()}
    assert "aten::scaled_dot_product_attention" in names
    assert not [name for name in names if "cudnn" in name]
