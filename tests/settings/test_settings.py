import dataclasses
from pathlib import Path

import numpy
import pytest

from rlhf_ext._cli._evaluate import EvaluateSettings
from rlhf_ext._cli._main import parsed
from rlhf_ext._cli._sft import SftSettings
from rlhf_ext._cli._train_reward import TrainRewardSettings
from rlhf_ext._cli._train_settings import TrainSettings
from rlhf_ext._settings import flattened, given_values, settings_in
from rlhf_ext.train import PPOConfig


def settings_of(*flags):
    args = parsed(["train", "--out=run", *flags])
    return TrainSettings.of(given_values(TrainSettings, args))


def test_a_flag_overrides_the_file_and_the_file_the_preset(tmp_path):
    lines = 'preset = "tldr"\r\nbatch-size = 4\r\nepochs = 3\r\nvalue_clip = "none"\r\nbf16 = true'
    (tmp_path / "run.toml").write_bytes(lines.encode("utf-8-sig"))
    settings = settings_of(f"--config={tmp_path}/run.toml", "--epochs=1", "--no-bf16")
    wanted = PPOConfig.preset("tldr", batch_size=4, epochs=1, value_clip=None)
    assert settings.ppo == wanted
    assert settings_of().ppo.stop_strings == (".", "!", "?")
    assert settings_of("--stop-strings").ppo.stop_strings == ()
    assert settings_of("--stop-strings", r"\n", r"\\n").ppo.stop_strings == ("\n", r"\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rat = 1", "no setting learning_rat: did you mean learning_rate?"),
        ("[train]\nsteps = 1", "under no heading"),
        ('steps = "many"', "steps must be a valid integer, got 'many'"),
        ('steps = "none"', "steps must be a valid integer"),
        ("\nsteps = ", "line 2"),
        ("batch_size = 1\nbatch-size = 2", "set twice"),
        ('preset = "poetry"', "preset must be 'sentiment', "),
        ("format = 6", "format version 6"),
        ("text-only = true", "text_only was removed: take out of the rows"),
        ('format = "3"', "format version '3'"),
    ],
)
def test_a_bad_config_file(train, capsys, line, message):
    Path("bad.toml").write_text(line)
    assert train("--config=bad.toml") == 1
    assert message in capsys.readouterr().err


def test_the_presets_are_the_papers():
    names = ("sentiment", "descriptiveness", "tldr", "cnndm")
    for key, values in {
        "max_prompt_tokens": (64, 64, 500, 500),
        "max_response_tokens": (24, 24, 75, 75),
        "stop_from": (16, 16, 55, 55),
        "temperature": (0.7, 0.7, 0.7, 0.5),
        "beta": (0.15, 0.15, 0.03, 0.1),
        "target_kl": (10, 6, None, None),
        "whiten_rewards": (True, True, False, False),
        "batch_size": (1024, 1024, 512, 512),
        "learning_rate": (1.41e-5, 1.41e-5, 7.07e-6, 7.07e-6),
        "adam": ("tensorflow",) * 4,
        "cut_off": ("penalty",) * 4,
    }.items():
        assert tuple(getattr(PPOConfig.preset(name), key) for name in names) == values
    with pytest.raises(ValueError, match="one of 'sentiment'"):
        PPOConfig.preset("poetry")


def test_a_prefix_keeps_two_groups_apart():
    settings = settings_of("--epochs=3", "--reward-epochs=5")
    assert (settings.ppo.epochs, settings.online.training.epochs) == (3, 5)
    assert TrainSettings.of(flattened(settings)) == settings
    with pytest.raises(ValueError, match="reward_epochs must be greater than or equal to 1"):
        settings_of("--reward-epochs=0")


@pytest.mark.parametrize("word", ["mock", "people"])
def test_a_folder_does_not_capture_a_labelers_keyword(tmp_path, monkeypatch, word):
    monkeypatch.chdir(tmp_path)
    Path(word).mkdir()
    assert settings_of(f"--labeler={word}").online.labeling.labeler == word
    assert settings_of(f"--labeler=./{word}").online.labeling.labeler == str(Path(word).resolve())


def test_a_number_too_large_for_a_float():
    with pytest.raises((TypeError, ValueError), match="penalty must be a valid number"):
        PPOConfig(penalty=10**400)


@pytest.mark.parametrize(
    "kind", [TrainSettings, TrainRewardSettings, SftSettings, EvaluateSettings]
)
def test_no_two_groups_of_a_command_share_a_name(kind):
    def count(kind):
        fields = dataclasses.fields(kind)
        return sum(count(f.type) if dataclasses.is_dataclass(f.type) else 1 for f in fields)

    assert len(settings_in(kind)) == count(kind)


@pytest.mark.parametrize(
    ("setting", "kind"),
    [({"steps": 0}, ValueError), ({"steps": True}, TypeError), ({"adam": "sgd"}, ValueError)],
)
def test_the_kinds_of_error(setting, kind):
    with pytest.raises(kind, match=f"{next(iter(setting))} must"):
        PPOConfig(**setting)


def test_numpys_floats_are_numbers():
    assert PPOConfig(beta=numpy.float32(0.5), lam=numpy.float64(0.5), gamma=1).beta == 0.5
