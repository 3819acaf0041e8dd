"""What `rlhf-ext train` takes beyond a `PPOConfig`."""

from dataclasses import dataclass
from typing import ClassVar

from rlhf_ext.train._config import PPOConfig, Sampling
from rlhf_ext.train._fields import Settings, setting
from rlhf_ext.train._presets import PRESETS

SENTENCE_ENDS = (".", "!", "?")


@dataclass(frozen=True, kw_only=True)
class Command(Settings):
    """What every command that runs a model takes."""

    _command: ClassVar[str]

    out: str = setting("", "the folder for the results (required)", may_change=True, metavar="DIR")
    model: str | None = setting(
        None,
        "a causal LM's name or folder (default: distilgpt2 on CPU, gpt2 on a GPU)",
        metavar="M",
    )
    preset: str | None = setting(None, "a task of the paper", choices=tuple(PRESETS))
    resume: bool = setting(False, "go on with the run in the folder, if any", may_change=True)


@dataclass(frozen=True, kw_only=True)
class Writing(Command, Sampling):
    # A base model seldom writes EOS, so without these no response would end.
    stop_strings: tuple[str, ...] = setting(
        SENTENCE_ENDS, "a token that holds one ends the response", metavar="TEXT"
    )


@dataclass(frozen=True, kw_only=True)
class PromptSource(Settings):
    prompts: str | None = setting(
        None,
        "text, JSONL, JSON, CSV or TSV (default: 300 short openings)",
        may_change=True,  # What is in the file may not.
        metavar="FILE",
    )
    prompt_column: str | None = setting(None, "the column that holds the prompts")
    book: bool | None = setting(None, "the text file is a book, to be cut into prompts")
    book_min_tokens: int = setting(32, "of a prompt cut from a book", low=1)
    book_max_tokens: int = setting(64, "of a prompt cut from a book", low=1)


@dataclass(frozen=True, kw_only=True)
class Scoring(Settings):
    reward: str | None = setting(
        None,
        "a classifier's name or folder, or module:function (default: a sentiment classifier)",
        metavar="R",
    )
    reward_label: str | None = setting(None, "the classifier's label to aim for")


@dataclass(frozen=True, kw_only=True)
class Training(Scoring, PromptSource, Writing, PPOConfig):
    _command = "train"

    save_every: int = setting(50, "steps between checkpoints", low=1, may_change=True)
    eval_episodes: int = setting(192, "sampled before and after training", low=0, may_change=True)
    log_with: tuple[str, ...] = setting(
        (), "trackers to send the metrics to", choices=("tensorboard", "wandb"), may_change=True
    )
