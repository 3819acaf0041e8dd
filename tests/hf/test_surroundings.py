"""`hf` on every type of model, on two ranks, and inside our own commands."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlhf_ext import hf
from rlhf_ext._lm import Classifier
from rlhf_ext._settings import ComputeSettings
from tests import launching
from tests.hf.families import SPEEDS, batch, paths_checked, recorded, tiny
from tests.hf.test_logprobs import assert_close, with_gradients
from tests.hf.watching import trusted
from tests.train import toys

# A type for each path, and for each mechanism that has misled the probe.
TYPICAL = (
    "gpt2 opt gemma2 mixtral ergo lfm2 mamba mamba2 qwen3_next bloom roberta bart reformer cpmant"
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[] if kind in TYPICAL.split() else [pytest.mark.slow])
        for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ],
)
def test_each_type_gives_its_own_logprobs_on_a_path_no_slower_than_before(kind):
    found, earlier = paths_checked(kind)[0] or ["not_run"], recorded().get(kind, [])
    slower = [x for x, y in zip(found, earlier, strict=False) if SPEEDS.index(x) > SPEEDS.index(y)]
    assert not slower, f"it took {earlier}"


@pytest.mark.slow
def test_ddp_and_fsdp():
    done = launching.launch("fork", "tests.hf.two_ranks")
    assert done.stdout.count("all agree") == 2, done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "llama4_text", "lfm2", "mamba2", "mamba"])
def test_a_backbone_that_shares_gives_what_it_gave(kind):
    """Positions count the padding on the left, as they do for a caller that passes none."""
    model, (ids, attended, _), reports = tiny(kind), batch(), []

    def logits():
        return model(ids, attention_mask=attended, use_cache=False).logits * attended[..., None]

    expected = with_gradients(model, logits())
    with hf.sharing(model, reports.append):
        found = logits()
        assert len(model(ids, output_hidden_states=True).hidden_states[0]) == len(ids)
    assert_close(with_gradients(model, found), expected)
    assert (reports[0] is None) == (kind != "mamba")
    assert reports[1].startswith("the model is also given")


def counting(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(
        trusted(lambda _, args: counts.append(args[0].numel()))
    )
    return counts


def test_a_reward_model_reads_a_prompt_once():
    config = toys.of_family("llama", num_labels=1).config
    model = AutoModelForSequenceClassification.from_config(config).eval()
    reward = Classifier(model, toys.tokenizer(), ComputeSettings(micro_batch_size=2))
    prompts, responses = ["the cat " * 9, "a dog " * 9] * 2, [" good", " bad", " bad a", " good a"]
    rows = map(reward.encode, prompts, responses)
    expected = torch.cat([model(torch.tensor([row])).logits[0] for row in rows])
    reward(prompts, responses)
    counts = counting(model)
    assert_close(reward(prompts, responses), expected)
    assert counts == [18 + 3] * 2


def test_the_trainer_reads_a_groups_prompt_once(monkeypatch):
    toys.script_samples(monkeypatch, [[toys.GOOD, toys.EOS], [toys.BAD, toys.EOS]] * 2)
    settings = {"advantage": "grpo", "samples_per_prompt": 2, "micro_batch_size": 3, "epochs": 1}
    trainer = toys.trainer_of(model := toys.model(), **settings)
    trainer.reference_model.lm_head.weight.data += 0.01  # While the two are equal, it does not run.
    hf.explain(trainer.reference_model)
    reference = counting(trainer.reference_model)
    rollout = trainer.rollout(["the cat " * 9, "a dog " * 9])
    policy = counting(model)
    trainer.update(rollout)
    assert policy == reference == [18 + 2] * 2
