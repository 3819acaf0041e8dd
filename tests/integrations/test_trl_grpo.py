"""The newest TRL's trainers, with the patch and without."""

import copy

import pytest
import torch
import trl
from datasets import Dataset

from rlhf_ext.hf._layout import Layout
from rlhf_ext.train import PPOTrainer
from tests.integrations.comparing import with_ops_seen
from tests.integrations.trl_runs import patched, trained
from tests.lm.templates import TEMPLATES, tokenizer_of
from tests.train import toys

GEMMA = {"final_logit_softcapping": 2.0, "head_dim": 8}
OPT = {"ffn_dim": 32, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.4}


@pytest.mark.parametrize(
    ("method", "family", "lora"),
    [
        ("GRPO", "llama", False),
        ("GRPO", "llama", True),
        ("GRPO", "gemma2", False),
        ("GRPO", "gpt2", False),  # TRL lets padding shift its positions.
        ("GRPO", "opt", False),  # It counts positions from the mask, so padding shifts none.
        ("RLOO", "llama", False),
        ("DPO", "llama", False),
    ],
)
def test_the_update_is_the_same(tmp_path, monkeypatch, method, family, lora):
    model = toys.of_family(family, **{"gemma2": GEMMA, "opt": OPT}.get(family, {}))
    lengths = {len(ids) for ids in toys.tokenizer()(toys.PROMPTS)["input_ids"]}
    assert len(lengths) > 1  # So TRL pads the prompts on the left.
    given = method, toys.save(tmp_path / "start", model), tmp_path / "out"
    settings = {"lora": lora, "max_steps": 4, "per_device_train_batch_size": 8, "beta": 0.04}
    settings |= {} if method == "DPO" else {"num_iterations": 2}
    (expected, their_metrics), seen = with_ops_seen(lambda: trained(*given, **settings))
    assert not seen
    flat, lay_out = [], Layout.flat
    monkeypatch.setattr(Layout, "flat", lambda *args: flat.append(args[2].size) or lay_out(*args))
    with patched(sampling=False) as counts:
        (found, metrics), seen = with_ops_seen(lambda: trained(*given, **settings))
    assert seen
    assert sum(size > 12 for size in flat) >= 4  # The probe's trees have 12 nodes.
    for name in ["shared_prefixes", "ChunkedLogProbFunction"][: 1 + (method != "DPO")]:
        assert counts[name][0] >= 4
        assert not counts[name][1]
    assert max(change.abs().max() for change in expected.values()) > 1e-2
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert metrics == pytest.approx(their_metrics, rel=1e-4, abs=1e-6)


def test_trls_own_rewards_give_their_scores_in_our_trainer(tmp_path):
    from trl import rewards

    functions = {
        "format": rewards.think_format_reward,
        "repetition": rewards.get_repetition_penalty_reward(2),
        "overlong": rewards.get_soft_overlong_punishment(30, 15),
    }
    texts = ["<think>a</think>b", "no no no no no no", "<think>a" + "b" * 15, "<think></think>"]
    tokenizer, model = tokenizer_of(TEMPLATES["phi3"]), toys.of_family("llama", vocab_size=300)
    ids = [tokenizer(text + "</s>")["input_ids"] for text in texts]
    rows = [{"prompt": [{"role": "user", "content": "Hi"}]}] * len(texts)

    config = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    theirs = trl.GRPOTrainer(
        copy.deepcopy(model),  # TRL replaces its forward.
        [*functions.values()],
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    expected = theirs._calculate_rewards(rows, [row["prompt"] for row in rows], completions, ids)
    assert expected.any(0).all()

    responses = [{"tokens": row, "truncated": False} for row in ids]
    ours = PPOTrainer(model, tokenizer, functions, generate=lambda _: responses).rollout(rows)
    found = torch.tensor([[*parts.values()] for parts in ours._parts], dtype=expected.dtype)
    assert torch.equal(found, expected)  # TRL keeps rewards in float32.
    torch.testing.assert_close(ours.scores, expected.sum(1))
