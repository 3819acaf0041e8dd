"""The defaults that depend on other settings, and those that stored runs began with."""

import copy
import dataclasses
import json
from pathlib import Path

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
        ("format = 1", ("paper", True, 256, False, SENTENCE, "bootstrap")),
        ("format = 2", ("ridge", False, 256, False, SENTENCE, "bootstrap")),
        ("format = 2\nstop_strings = []", ("ridge", False, 256, False, (), "bootstrap")),
        ('format = 2\npreset = "reasoning"', ("ridge", False, 512, False, (), "score")),
        ("format = 3", ("ridge", False, None, True, (), "score")),
        ("", ("ridge", False, None, True, (), "score")),
    ],
)
def test_a_config_file_takes_the_defaults_of_its_format(tmp_path, line, wanted):
    (tmp_path / "c.toml").write_text(line)
    found = settings_of(f"--config={tmp_path}/c.toml", "--prompts=a.txt").in_use()
    names = ("critic", "verbatim", "max_prompt_tokens", "strict", "stop_strings", "cut_off")
    assert tuple(found[name] for name in names) == wanted


def test_so_do_the_other_commands():
    assert SftSettings.of({"format": 2}).format.max_response_tokens == 256
    assert SftSettings.of({}).format.max_response_tokens is None
    assert EvaluateSettings.of({"format": 2, "reward": "a:b"}).labeling.labeler == "mock"
    assert TrainRewardSettings.of({"format": 2}).sampling.stop_strings == SENTENCE


def test_a_program_that_left_the_defaults_resumes_under_those_it_began_with(tmp_path):
    model, path = toys.model(), Path(tmp_path, "state")
    former = {"cut_off": "bootstrap", "max_prompt_tokens": 256, "strict": False}
    first = toys.trainer_of(copy.deepcopy(model), steps=3, **former)
    prompts = ["the " * 40, "cat"]  # The first does not fit.
    with pytest.warns(UserWarning, match="too long"):
        steps = first.train(prompts)
    next(steps)
    first.save(path)
    with pytest.raises(ValueError, match="must stay"):
        toys.trainer_of(copy.deepcopy(model), steps=3).load(path)

    state = json.loads(safe_open(path, "pt").metadata()["rlhf_ext"])
    del state["defaults"], state["checksum"], state["config"]["strict"]
    save_file(load_file(path), tmp_path / "released", {"rlhf_ext": json.dumps(state)})
    path = tmp_path / "released"
    for wanted in steps:  # Also after it has been saved again.
        resumed = toys.trainer_of(copy.deepcopy(model), steps=3)
        resumed.load(path)
        assert resumed.config == dataclasses.replace(PPOConfig(steps=3), **former)
        with pytest.warns(UserWarning, match="too long"):
            assert next(resumed.train(prompts)) == wanted
        resumed.save(path)
