"""Runs the docs' call of vLLM against a stand-in, which notes what it is given."""

import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from build_tools.graph import ROOT
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.train import toys
from tests.train.toys import BAD, DOG, EOS, GOOD, PROMPTS


class Engine:
    def __init__(self, name, gpu_memory_utilization=0.9, logprobs_mode="raw_logprobs"):
        self.memory, self.mode = gpu_memory_utilization, logprobs_mode
        self.model, self.cached_from, self.calls = toys.model(), None, []

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        self.model = AutoModelForCausalLM.from_pretrained(kwargs["weights_path"])

    def reset_prefix_cache(self):
        self.cached_from = None

    def generate(self, prompts, settings):
        self.cached_from = self.cached_from or self.model
        self.calls.append((settings, self.cached_from.lm_head.weight))
        rows = [[(GOOD, BAD)[at % 2], DOG] for at in range(len(prompts))]
        return [SimpleNamespace(outputs=[self._output(ids)]) for ids in rows]

    def _output(self, ids):
        logprobs = [{token: SimpleNamespace(logprob=-2.0)} for token in ids]
        return SimpleNamespace(token_ids=ids, finish_reason="stop", logprobs=logprobs)


@pytest.mark.parametrize(("stop_at_eos", "stop_ids"), [(True, [EOS, DOG]), (False, [])])
def test_the_docs_call_of_vllm(tmp_path, stop_at_eos, stop_ids):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/rewards.md").read_text())
    (code,) = (block for block in blocks if "vllm.LLM" in block)
    model = toys.model()
    model.generation_config.eos_token_id = DOG
    config = PPOConfig(steps=2, batch_size=4, stop_strings=(".",), stop_at_eos=stop_at_eos)
    names = {
        "vllm": SimpleNamespace(LLM=Engine, SamplingParams=dict),
        "PPOTrainer": PPOTrainer,
        "name": "toy",
        "folder": str(tmp_path / "weights"),
        "model": model,
        "tokenizer": toys.tokenizer(),
        "reward": toys.goodness,
        "config": config,
    }
    exec(code, names)
    engine, weights = names["llm"], [model.lm_head.weight.detach().clone()]
    assert (engine.memory < 0.5, engine.mode) == (True, "processed_logprobs")
    weights += [model.lm_head.weight.detach().clone() for _ in names["trainer"].train(PROMPTS)]
    assert not torch.equal(weights[0], weights[1])
    for (settings, used), current in zip(engine.calls, weights[:2], strict=True):
        assert torch.equal(used, current)
        assert (settings["stop_token_ids"], settings["stop"]) == (stop_ids, ["."])
        assert settings["ignore_eos"] != stop_at_eos
