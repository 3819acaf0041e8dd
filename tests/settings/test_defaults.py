"""The defaults that depend on other settings, and those that stored runs began with."""

import copy
import json

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rlhf_ext._cli._evaluate import EvaluateSettings
from rlhf_ext._cli._sft import SftSettings
from rlhf_ext._cli._train_reward import TrainRewardSettings
from rlhf_ext.train import PPOConfig
from tests.settings.test_settings import settings_of
from tests.train import toys

SENTENCE = (".", "!", "?")


def test_sentences_end_responses_only_to_the_built_in_prompts():
    own = settings_of("--prompts=sums.jsonl").ppo
    assert (own.stop_strings, own.cut_off) == ((), "score")
    assert (settings_of().ppo.stop_strings, settings_of().ppo.cut_off) == (SENTENCE, "bootstrap")
    assert settings_of("--prompts=a.txt", "--preset=sentiment").ppo.stop_strings == (".",)
    assert EvaluateSettings.of({}).sampling.stop_strings == SENTENCE
    assert EvaluateSettings.of({"prompts": "a.txt"}).sampling.stop_strings == ()
    assert TrainRewardSettings.of({}).sampling.stop_strings == ()
    assert PPOConfig().cut_off == "score"


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("format = 1", ("paper", 256, False, SENTENCE, "bootstrap")),
        ("format = 2", ("ridge", 256, False, SENTENCE, "bootstrap")),
        ("format = 2\nstop_strings = []", ("ridge", 256, False, (), "bootstrap")),
        ('format = 2\npreset = "reasoning"', ("ridge", 512, False, (), "score")),
        ("format = 4\ntext_only = true\nstrict = true", ("ridge", None, False, (), "score")),
        ("format = 4\nverbatim = false", ("ridge", None, True, (), "score")),
        ("", ("ridge", None, True, (), "score")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*text_only was removed")
def test_a_config_file_takes_the_defaults_of_its_format(tmp_path, line, wanted):
    (tmp_path / "c.toml").write_text(line)
    found = settings_of(f"--config={tmp_path}/c.toml", "--prompts=a.txt").in_use()
    names = ("critic", "max_prompt_tokens", "strict", "stop_strings", "cut_off")
    assert tuple(found[name] for name in names) == wanted


def test_so_do_the_other_commands():
    assert SftSettings.of({"format": 2}).format.max_response_tokens == 256
    assert SftSettings.of({}).format.max_response_tokens is None
    assert EvaluateSettings.of({"format": 2, "reward": "a:b"}).labeling.labeler == "mock"
    assert TrainRewardSettings.of({"format": 2}).sampling.stop_strings == SENTENCE


@pytest.mark.parametrize(
    "name", ["text_only", "verbatim", "cut_repeated_prompts", "example_per_reply"]
)
def test_a_removed_setting_is_named(tmp_path, name):
    (tmp_path / "c.toml").write_text(f"format = 4\n{name} = true")
    with pytest.warns(UserWarning, match=f"c.toml: {name} was removed"):
        assert name not in settings_of(f"--config={tmp_path}/c.toml").in_use()
    flag = "--" + name.replace("_", "-")
    with pytest.raises(ValueError, match=f"{flag} was removed: "):
        settings_of(flag)


def test_a_checkpoint_of_format_1_resumes_under_its_own_settings_only(tmp_path):
    model, path, former = toys.model(), tmp_path / "state", {"steps": 2, "critic": "paper"}
    first = toys.trainer_of(copy.deepcopy(model), **former)
    next(steps := first.train(toys.PROMPTS))
    first.save(path)
    state = json.loads(safe_open(path, "pt").metadata()["rlhf_ext"])
    del state["defaults"], state["checksum"], state["config"]["critic"], state["config"]["strict"]
    save_file(load_file(path), tmp_path / "released", {"rlhf_ext": json.dumps(state)})

    with pytest.raises(ValueError, match="critic must stay 'paper'"):
        toys.trainer_of(copy.deepcopy(model), steps=2).load(tmp_path / "released")
    resumed = toys.trainer_of(model, **former)
    resumed.load(tmp_path / "released")
    assert resumed.config == PPOConfig(**former)
    assert list(resumed.train(toys.PROMPTS)) == list(steps)
