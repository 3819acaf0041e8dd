"""The vocabulary ops at full size: on GPT-2's own logits, and past 2^31 elements."""

import functools
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf_ext
from tests.batches import assert_is, assert_within

pytestmark = pytest.mark.slow

TEXT = (
    "The kernel reads each logit once. One, two, three, four, five, six, seven, eight, nine, ten. "
    "The capital of the United States of America is Washington, D.C.; zebra quantum marmalade!"
)


@functools.cache
def gpt2():
    """Its final hidden states, output weight, logits, and the tokens that they predict."""
    name = "openai-community/gpt2"
    tokens = AutoTokenizer.from_pretrained(name)([TEXT] * 2, return_tensors="pt")["input_ids"]
    tokens[1] = tokens[1].flip(0)
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    hidden = model.transformer(tokens).last_hidden_state
    return hidden[:, :-1], model.lm_head.weight, model.lm_head(hidden), tokens[:, 1:]


@pytest.mark.download
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_gpt2_within_2e_5_of_float64(ops, dtype, temperature):
    _, _, whole, tokens = gpt2()
    logits = whole.to(dtype)[:, :-1]
    assert logits.float().mean() < -50  # Where an uncentred entropy loses digits.
    log_p = (logits.double() / temperature).log_softmax(-1)
    logprobs, entropy = ops.token_logprobs_and_entropy(logits, tokens, temperature=temperature)
    assert_within(logprobs, log_p.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), 2e-5)
    assert_within(entropy, -(log_p.exp() * log_p).sum(-1), 2e-5)


@pytest.mark.download
def test_gpt2_from_its_hidden_states(ops):
    hidden, weight, _, tokens = gpt2()
    logits = hidden.flatten(0, 1).to(ops.device) @ weight.to(ops.device).T
    log_p = logits.cpu().double().log_softmax(-1).view(*tokens.shape, -1)
    logprobs, entropy = ops.linear_logprobs_and_entropy(hidden, weight, tokens)
    assert_within(logprobs, log_p.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), 2e-5)
    assert_within(entropy, -(log_p.exp() * log_p).sum(-1), 2e-5)


@pytest.mark.download
@pytest.mark.parametrize(("float32_logits", "limit"), [(False, 0.025), (True, 0.005)])
def test_gpt2_under_autocast(device, float32_logits, limit):
    hidden, weight, _, tokens = gpt2()
    exact = rlhf_ext.linear_logprobs(hidden.double(), weight.double(), tokens)
    given = (x.to(device) for x in (hidden, weight, tokens))
    with torch.autocast(device.type, torch.bfloat16):
        found = rlhf_ext.linear_logprobs(*given, float32_logits=float32_logits)
    assert (found.cpu() - exact).square().mean().sqrt() < limit


def test_offsets_past_2_to_the_31(kernels):
    """4.3 GB of logits, and as much again for their gradient."""
    logits = torch.empty(42, 1024, 50_257, dtype=torch.bfloat16, device=kernels.device)
    assert logits.numel() > 2**31
    # Masked rows are not read, which spares a CPU a minute. These lie on both sides of 2^31.
    mask, step = torch.zeros(42, 1024, dtype=torch.bool), 1 if kernels.name == "cuda" else 1023
    mask[:, ::step], logits[:, ::step] = True, 0
    tokens = torch.full((42, 1024), 50_000)
    logits[-1, -1, 50_000] = 10
    logprobs = kernels.token_logprobs(logits.requires_grad_(), tokens, mask)
    assert_is(logprobs[-1, -1], -1.188337)  # -log(1 + 50,256 / e^10)
    assert_within(logprobs[mask][:-1], [-10.824905] * (int(mask.sum()) - 1), 1e-6)

    (gradient,) = torch.autograd.grad(logprobs[-1, -1], logits)
    expected = torch.tensor([-math.exp(-11.188337), 1 - math.exp(-1.188337)])
    assert_within(gradient[-1, -1, 49_999:50_001].cpu(), expected, expected.abs() / 256)
    assert not gradient[-1, :-1].any()
