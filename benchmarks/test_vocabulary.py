"""The ops over the vocabulary beside eager PyTorch, at GPT-2's size in float32."""

import pytest
import torch

import rlhf_ext
from benchmarks import baselines
from benchmarks.measuring import DEVICES, differentiate, vocabulary_inputs

WORKLOADS = [
    ("token_logprobs_and_entropy", False),
    ("token_logprobs_and_entropy", True),
    ("exact_kl", True),
    ("linear_logprobs_and_entropy", True),
]


@pytest.mark.parametrize("module", [rlhf_ext, baselines], ids=["rlhf_ext", "eager"])
@pytest.mark.parametrize("tokens", [8, pytest.param(1024, id="1024-large")])
@pytest.mark.parametrize(("op", "backward"), WORKLOADS)
@pytest.mark.parametrize("device", DEVICES)
def test_vocabulary(benchmark, device, op, backward, tokens, module):
    inputs = vocabulary_inputs(op, tokens, device)

    def run(function):
        with torch.set_grad_enabled(backward):
            results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        gradients = differentiate(results, inputs) if backward else ()
        if device == "cuda":
            torch.cuda.synchronize()
        return *results, *gradients

    expected = run(getattr(rlhf_ext.reference, op))
    for found, wanted in zip(run(getattr(module, op)), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())
    del expected

    passes = "forward and backward" if backward else "forward"
    benchmark.group = f"{op}, {passes}, {tokens} tokens on {device}"
    benchmark(run, getattr(module, op))
