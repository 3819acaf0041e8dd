"""What the commands of `rlhf_ext.feedback` take."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlhf_ext.train._config import Computing, Prompting, Sampling
from rlhf_ext.train._fields import Settings, setting
from rlhf_ext.train._presets import PRESETS, SUMMARY_PRESETS
from rlhf_ext.train._settings import Command, PromptSource, Scoring, Training, Writing

_OF_PPO = ("batch_size", "epochs", "learning_rate", "max_grad_norm")


def _task(preset: str) -> dict[str, Any]:
    return {name: value for name, value in PRESETS[preset].items() if name not in _OF_PPO}


def _labels_a_batch(preset: str) -> int:
    return 32 if preset in SUMMARY_PRESETS else 8


@dataclass(frozen=True, kw_only=True)
class Fitting(Settings):
    """How a reward model is trained."""

    batch_size: int = setting(8, "labels a step of the reward model", low=1)
    epochs: int = setting(1, "passes over the labels", low=1)
    learning_rate: float = setting(
        1.77e-5, "of the reward model; it decays linearly to 0", above_zero=True, may_change=True
    )
    held_out: float = setting(0.1, "the share of labels kept for the accuracy", low=0, high=0.9)
    normalization_samples: int = setting(256, "of the starting model, to scale scores by", low=2)


def _as_in_fitting(name: str) -> Any:
    (field,) = (field for field in dataclasses.fields(Fitting) if field.name == name)
    return dataclasses.field(default=field.default, metadata=field.metadata)


@dataclass(frozen=True, kw_only=True)
class RewardTraining(Fitting, Writing):
    _command = "train-reward"

    labels: str = setting("", "JSON, JSONL, CSV or TSV (required)", may_change=True, metavar="FILE")
    save_every: int = setting(500, "steps between checkpoints", low=1, may_change=True)

    @classmethod
    def _preset(cls, name: str) -> Mapping[str, Any]:
        return _task(name) | {"batch_size": _labels_a_batch(name)}


@dataclass(frozen=True, kw_only=True)
class Labeling(Settings):
    labeler: str | None = setting(
        None, "mock, people, module:function, or a classifier's name or folder", metavar="L"
    )
    labeler_label: str | None = setting(None, "the label that such a classifier prefers")
    resample: bool | None = setting(
        None, "sample again until a response has ended and is not blank"
    )


@dataclass(frozen=True, kw_only=True)
class Tuning(Labeling, Training):
    """All of `rlhf-ext train`."""

    total_labels: int = setting(1000, "queries to have labelled in all", low=2)
    initial_labels: int | None = setting(None, "before the first step (default: half)", low=2)
    label_lookahead: int = setting(100, "queries asked ahead of need", low=0, may_change=True)
    retrainings: int = setting(2, "of the reward model, after its first training", low=0)
    validation_share: float = setting(
        0.1, "of queries that set policy against start", low=0, high=1
    )
    repeat_share: float = setting(0.05, "of queries that are answered five times", low=0, high=1)
    reward_batch_size: int = _as_in_fitting("batch_size")
    reward_epochs: int = _as_in_fitting("epochs")
    reward_learning_rate: float = _as_in_fitting("learning_rate")
    reward_held_out: float = _as_in_fitting("held_out")
    reward_normalization_samples: int = _as_in_fitting("normalization_samples")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labeler and self.reward:
            raise ValueError("give --labeler or --reward, not both: the labels make the reward")
        if (self.initial_labels or 0) > self.total_labels:
            raise ValueError(
                f"initial_labels must be at most total_labels, {self.total_labels}, "
                f"got {self.initial_labels}"
            )

    @classmethod
    def _preset(cls, name: str) -> Mapping[str, Any]:
        return PRESETS[name] | {
            "total_labels": 60_000 if name in SUMMARY_PRESETS else 5000,
            "label_lookahead": 1000,
            "retrainings": 19,
            "reward_batch_size": _labels_a_batch(name),
        }

    def fitting(self) -> Fitting:
        names = (field.name for field in dataclasses.fields(Fitting))
        return Fitting(**{name: getattr(self, f"reward_{name}") for name in names})


@dataclass(frozen=True, kw_only=True)
class Supervised(Command, Computing, Prompting):
    _command = "sft"
    _ignored = tuple(field.name for field in dataclasses.fields(Sampling))

    data: str = setting(
        "", "prompt and completion rows, or a book (required)", may_change=True, metavar="FILE"
    )
    prompt_column: str | None = setting(None, "the column that holds the prompts")
    completion_column: str | None = setting(None, "the column that holds the completions")
    batch_size: int = setting(8, "examples a step, over all processes", low=1)
    epochs: int = setting(1, "passes over the data", low=1)
    learning_rate: float = setting(1e-4, "it decays to 0 along a cosine", above_zero=True)
    held_out: float = setting(0.1, "the share kept for the validation loss", low=0, high=0.9)
    max_response_tokens: int = setting(256, "a longer completion keeps its start", low=1)
    block_tokens: int = setting(256, "of an example cut from a book", low=2)
    save_every: int = setting(500, "steps between checkpoints", low=1, may_change=True)

    @classmethod
    def _preset(cls, name: str) -> Mapping[str, Any]:
        return _task(name)


@dataclass(frozen=True, kw_only=True)
class Evaluation(Labeling, Scoring, PromptSource, Writing):
    _command = "evaluate"

    against: str | None = setting(
        None, "the other model, and the KL's reference (default: as for --model)", metavar="M"
    )
    from_run: str | None = setting(
        None, "take both models, the task and the held-out prompts from this run", metavar="RUN"
    )
    held_out_only: bool | None = setting(
        None, "use only the prompts that `train` holds out (default: unless --prompts is given)"
    )
    queries: int = setting(256, "comparisons of two samples from each model", low=1)
    answers: int = setting(1, "to each query, by different people", low=1, may_change=True)
    frontier_prompts: int = setting(16, "prompts for the best possible frontier", low=0)
    frontier_samples: int = setting(64, "of the other model, for each of those prompts", low=2)
    summaries: bool = setting(False, "report ROUGE, lead-3 and copying")
    completion_column: str | None = setting(None, "the column that holds the true summaries")

    @classmethod
    def _preset(cls, name: str) -> Mapping[str, Any]:
        return _task(name) | {"summaries": name in SUMMARY_PRESETS}
