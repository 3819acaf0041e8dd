"""Saving a model replaces an earlier model, and nothing else."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlhf_ext._data import replacing
from rlhf_ext._lm import load_causal_lm
from tests.train import toys
from tests.train.toys import PROMPTS, trainer_of


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("rank", [None, 1])
def test_the_users_files_stay_and_the_earlier_models_go(tmp_path, rank):
    folder = tmp_path / "saved"
    toys.model().save_pretrained(folder, max_shard_size=4000)
    (folder / "chat_template.jinja").write_text("stale")
    shards = list(folder.glob("model-*"))
    start = AutoModelForCausalLM.from_pretrained(toys.save(tmp_path / "base"))
    trainer = trainer_of(start, steps=1, learning_rate=0.01, lora_rank=rank)
    list(trainer.train(PROMPTS))
    trainer.save(folder / "checkpoint.safetensors")
    (folder / "logs").mkdir()
    for name in ("notes.txt", "README.md", "logs/config.json"):
        (folder / name).write_text("mine")
    mine = {path: data for path, data in contents(folder).items() if data == b"mine"}
    mine |= {path: path.read_bytes() for path in folder.glob("checkpoint*")}

    trainer.save_model(folder)
    assert mine.items() <= contents(folder).items()
    assert shards
    assert not any(path.exists() for path in [*shards, folder / "chat_template.jinja"])
    assert (folder / "config.json").exists() == (rank is None)
    tokens = torch.tensor([[2, 3, 4]])
    loaded = load_causal_lm(str(folder), torch.device("cpu"))[0]
    torch.testing.assert_close(loaded(tokens).logits, start(tokens).logits)


def test_a_base_is_never_overwritten(tmp_path):
    base = toys.save(tmp_path / "base")
    (tmp_path / "link").symlink_to(base)
    before = contents(base)
    first = trainer_of(AutoModelForCausalLM.from_pretrained(base), lora_rank=1)
    first.save_model(tmp_path / "adapter")
    merged = load_causal_lm(str(tmp_path / "adapter"), torch.device("cpu"))[0]
    for trainer in (first, trainer_of(merged, lora_rank=1)):
        for name in ("base", "link"):
            with pytest.raises(ValueError, match="holds the adapter's base model"):
                trainer.save_model(tmp_path / name)
    assert contents(base) == before


@pytest.mark.parametrize("text", ['{"port": 80}', "not JSON", "3"])
def test_a_config_of_the_users_own_is_not_taken_for_a_models(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=r"config\.json is not a model's"):
        trainer_of().save_model(tmp_path)
    assert contents(tmp_path) == {tmp_path / "config.json": text.encode()}


def test_a_runs_folders_keep_what_the_user_put_there(train, tmp_path):
    assert train() == 0
    Path("run/model/notes.txt").write_text("mine")
    assert train("--resume", "--steps=4") == 0
    with replacing(Path("run/model")) as new:  # As a new reward model is saved.
        toys.save(new)
    assert Path("run/model/notes.txt").read_text() == "mine"


def test_a_model_that_was_never_trained_is_not_saved(tmp_path):
    trainer = trainer_of(steps=1)
    steps = trainer.train(PROMPTS)
    for save in (trainer.save_model, trainer.save):
        with pytest.raises(RuntimeError, match="never iterated"):
            save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    list(steps)
    trainer.train(PROMPTS)  # No step is left for it to take.
    trainer.save_model(tmp_path / "saved")
