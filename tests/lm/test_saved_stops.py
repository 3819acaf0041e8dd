"""A saved folder stops in `generate` at the template's end of turn, however it is loaded."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from rlhf_ext._cli import main
from rlhf_ext._lm import load_causal_lm, write_model
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.feedback.helpers import write_rows
from tests.train import toys
from tests.train.toys import CAT, EOS, GOOD, THE

peft = pytest.importorskip("peft")
CPU, END = torch.device("cpu"), len(toys.WORDS)
TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {{ '<end> ' if m.role == 'assistant' else '. ' }}"
    "{% endfor %}"
)
LOADERS = {
    "transformers": AutoModelForCausalLM.from_pretrained,
    "pipeline": lambda folder: pipeline("text-generation", folder, device="cpu").model,
    "ours": lambda folder: load_causal_lm(folder, CPU)[0],
}


def saved_base(folder="base", eos=EOS):
    tokenizer = toys.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = TEMPLATE
    toys.of_family("llama", vocab_size=END + 1, eos_token_id=eos).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trainer_of(name, **settings):
    model, tokenizer = (x.from_pretrained(name) for x in (AutoModelForCausalLM, AutoTokenizer))
    return PPOTrainer(model, tokenizer, toys.goodness, PPOConfig(**settings))


def stops_at(model, token):
    """Whether `generate` ends after the first token, if the model is made to write `token`."""
    options = {"sequence_bias": [[[token], 1e4]], "max_new_tokens": 3, "do_sample": False}
    return model.generate(input_ids=torch.tensor([[THE, CAT]]), **options).shape == (1, 3)


def assert_stops(folder):
    loaders = dict(LOADERS)
    if Path(folder, "adapter_config.json").exists():
        loaders["peft"] = peft.AutoPeftModelForCausalLM.from_pretrained
    for name, load in loaders.items():
        model = load(str(folder))
        assert stops_at(model, END), name
        assert not stops_at(model, GOOD), name
        assert EOS in model.generation_config.eos_token_id, name


def named_base(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in Path(folder).iterdir()}


def test_sft_with_lora(train, capsys):
    write_rows("d.jsonl", [{"prompt": "the " * n + "cat", "completion": "good"} for n in range(9)])
    Path(saved_base(), "model.safetensors").chmod(0o400)
    before = files_of("base")
    assert main(["sft", "--data=d.jsonl", "--model=base", "--lora-rank=2", "--out=run"]) == 0
    assert Path("run/model/adapter_model.safetensors").exists()
    assert capsys.readouterr().err.count("After a move or an upload") == 1
    assert_stops("run/model")
    assert files_of("base") == before


@pytest.mark.parametrize("rank", ["none", "2"])
@pytest.mark.mostly_slow
def test_train(train, rank):
    assert train(f"--model={saved_base()}", f"--lora-rank={rank}", "--steps=1") == 0
    assert_stops("run/model")
    assert train("--model=run", "--out=again", "--lora-rank=2", "--steps=1") == 0
    assert_stops("again/model")


def test_a_model_that_was_not_trained_in_the_template_keeps_its_stop_tokens(tmp_path):
    model, tokenizer = load_causal_lm(saved_base(tmp_path / "base"), CPU)
    write_model(model, tokenizer, tmp_path / "tuned", chat=False)
    assert not stops_at(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"), END)


@pytest.mark.filterwarnings("error:The adapter in")
def test_an_adapter_names_its_real_base_if_that_stops_there(tmp_path):
    base = saved_base(tmp_path / "base", eos=[EOS, END])
    trainer_of(base, lora_rank=2).save_model(tmp_path / "tuned")
    assert named_base(tmp_path / "tuned") == base
    assert_stops(tmp_path / "tuned")


def test_we_load_an_adapter_that_was_moved_and_still_check_its_base(tmp_path):
    trainer = trainer_of(base := saved_base(tmp_path / "base"), lora_rank=2)
    with pytest.warns(UserWarning, match="After a move or an upload"):
        trainer.save_model(tmp_path / "tuned")
    moved = str(shutil.move(tmp_path / "tuned", tmp_path / "moved"))
    shutil.rmtree(Path(moved, "linked_base"))
    assert stops_at(load_causal_lm(moved, CPU)[0], END)
    saved_base(base)
    with pytest.raises(ValueError, match="are not those that the adapter was trained on"):
        load_causal_lm(moved, CPU)


def test_saving_again_over_a_linked_base(tmp_path):
    base, tuned = saved_base(tmp_path / "base"), tmp_path / "tuned"
    before = files_of(base)
    trainer_of(base, lora_rank=2).save_model(tuned)
    model = AutoModelForCausalLM.from_pretrained(tuned)
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)
    trainer = PPOTrainer(model, AutoTokenizer.from_pretrained(tuned), toys.goodness, PPOConfig())
    with pytest.raises(ValueError, match="holds the adapter's base model"):
        trainer.save_model(base)
    for folder in (tuned, tmp_path / "other"):
        trainer.save_model(folder)
        assert_stops(folder)

    trainer_of(base).save_model(tuned)
    assert not (tuned / "linked_base").exists()
    assert_stops(tmp_path / "other")
    assert files_of(base) == before
    (tuned / "linked_base").mkdir()
    with pytest.raises(ValueError, match="linked_base is not a model's"):
        trainer_of(base).save_model(tuned)
