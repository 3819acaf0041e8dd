"""The groups of settings that several commands share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from rlhf_ext._errors import UserValueError
from rlhf_ext._settings._fields import Settings, composed, flattened, group, setting, settings_in
from rlhf_ext._settings._formats import SENTENCE_ENDS, migrated
from rlhf_ext._settings._presets import PRESETS, task_of

_C = TypeVar("_C", bound="CommandSettings")
# Limits far above any real run, which make a slip of the keyboard an error and not a stall.
MOST_ROWS, MOST_WEIGHT = 1_000_000, 1e9


def lora_rank_setting() -> int | None:
    return setting(
        None,
        "train a LoRA adapter of this rank on every linear layer, and not the model",
        ge=1,
        le=65_536,
    )


def prompt_column_setting() -> str | None:
    return setting(None, "the column that holds the prompts, if it has an unusual name")


def reward_weights_setting() -> tuple[float, ...]:
    return setting(
        (), "the rewards' weights, in their order (default: all 1)", ge=-MOST_WEIGHT, le=MOST_WEIGHT
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """The run."""

    out: str = setting(
        "",
        "the folder for the results (required). One that holds another run is refused",
        may_change=True,
        metavar="DIR",
    )
    model: str | None = setting(
        None,
        "the causal language model: its name, its folder or the folder of a run "
        "(default: distilbert/distilgpt2 on CPU, openai-community/gpt2 on a GPU)",
        holds="source",
        metavar="M",
    )
    preset: str | None = setting(
        None,
        "take the defaults from a task of Ziegler et al. 2019, or those for checkable rewards",
        choices=tuple(PRESETS),
    )
    resume: bool = setting(
        False, "go on with the run in the folder, or start one if it has none", may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class PromptFormat(Settings):
    """The model's input."""

    max_prompt_tokens: int | None = setting(
        None,
        "cut a longer prompt to this many tokens, or to what fits in the model's context "
        "(default: cut none, and refuse one that does not fit)",
        ge=1,
    )
    prompt_keep: str = setting(
        "end",
        "which part of a long prompt is kept: its end, its start, or its first whole lines",
        choices=("end", "start", "lines"),
    )
    prompt_prefix: str = setting(
        "", "text to put before each prompt. The reward does not see it", holds="text"
    )
    prompt_suffix: str = setting(
        "", "text to put after each prompt. The reward does not see it", holds="text"
    )
    system_prompt: str | None = setting(
        None,
        "the system's turn, for prompts that have none. The reward does not see it",
        holds="text",
    )
    chat_template: bool | None = setting(
        None, "make each prompt a user's turn in a chat (default: if the tokenizer has a template)"
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None,
        'keywords for the chat template, as in {"enable_thinking": false}. A column of this name '
        "overrides them",
    )
    strict: bool = setting(
        True,
        "refuse prompts that a model would not see as written: with a column, a turn or a field "
        "left out, or too long for a classifier",
        may_change=True,
    )
    max_response_tokens: int = setting(
        20, "the most tokens of a response. One that has not ended by then is cut off", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Settings):
    """Running the models."""

    seed: int = setting(
        0,
        "the random seed for sampling and the order of the data",
        ge=0,
        le=2**63 - 1,
    )
    micro_batch_size: int | None = setting(
        None,
        "the most rows in one forward and backward pass (default: all; 16 for a classifier's "
        "scores)",
        ge=1,
        may_change=True,
    )
    bf16: bool = setting(
        False, "compute in bfloat16. The weights, Adam and the critic stay in float32"
    )
    gradient_checkpointing: bool = setting(
        False, "compute each layer again in backward, to save memory", may_change=True
    )


# These three inherit only because the public PPOConfig, which extends this one, is flat.
@dataclass(frozen=True, kw_only=True)
class SamplingSettings(ComputeSettings, PromptFormat):
    """Sampling."""

    temperature: float = setting(
        1.0,
        "the softmax's temperature, for sampling and for all log-probs",
        ge=1e-30,
        le=1e30,
    )
    stop_strings: tuple[str, ...] = setting(
        (),
        "the token that completes one of these texts ends the response "
        "(default: . ! ? for the built-in prompts, and otherwise none)",
        holds="text",
    )
    stop_from: int = setting(
        0, "the first position in a response, from 0, at which a stop string ends it", ge=0
    )
    stop_at_eos: bool = setting(
        True, "end a response at an EOS token. If off, that is a token like any other"
    )
    sampling_batch_size: int | None = setting(
        None,
        "the most responses sampled at once (default: all; 64 for labels and evaluation)",
        ge=1,
        may_change=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_strings and self.stop_from >= self.max_response_tokens:
            raise UserValueError(
                f"stop_from must be below max_response_tokens, {self.max_response_tokens}, "
                f"got {self.stop_from}"
            )


@dataclass(frozen=True, kw_only=True)
class PromptSource(Settings):
    """The prompts."""

    prompts: str | None = setting(
        None,
        "the prompts: a file of text, JSONL, JSON, CSV, TSV or Parquet, a folder, or a data set "
        "as NAME:SPLIT. On resuming they may have moved, "
        "but not changed (default: 300 short, model-written openings)",
        may_change=True,
        holds="data",
    )
    prompt_column: str | None = prompt_column_setting()
    book: bool | None = setting(None, "take the text file for a book, and cut it into prompts")
    book_min_tokens: int = setting(32, "the fewest tokens of a prompt cut from a book", ge=1)
    book_max_tokens: int = setting(64, "the most tokens of a prompt cut from a book", ge=1)


@dataclass(frozen=True, kw_only=True)
class RewardSource(Settings):
    """The reward."""

    reward: tuple[str, ...] = setting(
        (),
        "what scores a response: a classifier's name or folder, or module:function. Several are "
        "added up (default: a sentiment classifier)",
        holds="source",
        one_or_more=True,
        metavar="R",
    )
    reward_label: str | None = setting(None, "the classifier's label whose log-odds are the score")


@dataclass(frozen=True, kw_only=True)
class CommandSettings(Settings):
    """The base of a command's settings, which adds its own groups and fields."""

    command: ClassVar[str]
    ignored: ClassVar[Collection[str]] = ()  # Other commands' keys, skipped in a TOML file.

    run: RunSettings = group()

    @classmethod
    def preset_values(cls, name: str) -> Mapping[str, Any]:
        """The defaults that the preset `name` gives this command."""
        return task_of(name)

    @classmethod
    def of(cls: type[_C], values: Mapping[str, Any]) -> _C:
        """Builds the settings from flat values, which override those of the preset they name.

        If they are from a file, `format` is its version, from which they are migrated.
        """
        preset = cls.preset_values(values["preset"]) if values.get("preset") else {}
        today = migrated({**preset, **values}, cls.command)
        if "prompts" in settings_in(cls) and not today.get("prompts"):
            # The built-in prompts are sentences to finish, and a base model seldom writes EOS.
            today.setdefault("stop_strings", SENTENCE_ENDS)
        return composed(cls, today)

    def in_use(self) -> dict[str, Any]:
        """The flat values that the run depends on, and saves."""
        return flattened(self)
