"""The settings of `rlhf-ext train`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlhf_ext import _data
from rlhf_ext._errors import UserValueError
from rlhf_ext._settings import (
    MOST_ROWS,
    PRESETS,
    CommandSettings,
    PromptSource,
    RewardSource,
    Settings,
    adapter_defaults,
    flattened,
    group,
    setting,
)
from rlhf_ext.feedback import _online
from rlhf_ext.train import PPOConfig


@dataclass(frozen=True, kw_only=True)
class Partners(Settings):
    """Tools, an environment and a teacher."""

    tool: tuple[str, ...] = setting(
        (),
        "a function that the model may call, as module:name or file.py:name",
        holds="source",
        one_or_more=True,
        metavar="F",
    )
    environment: str | None = setting(
        None,
        "the class of which each episode gets an instance, as module:name or file.py:name",
        holds="source",
        metavar="F",
    )
    response_template: dict[str, Any] | None = setting(
        None, "how tool calls are found in a reply, if the tokenizer has no response_template"
    )
    teacher: str | None = setting(
        None,
        "a language model to learn from. With no --reward, its divergence is the whole loss",
        holds="source",
        metavar="M",
    )


@dataclass(frozen=True, kw_only=True)
class TrainSettings(CommandSettings):
    """Checkpoints and logs."""

    command = "train"

    source: PromptSource = group()
    reward: RewardSource = group()
    partners: Partners = group()
    ppo: PPOConfig = group()
    save_every: int = setting(50, "the number of steps between checkpoints", ge=1, may_change=True)
    held_out: float = setting(
        _data.HELD_OUT,
        "the share of the prompts that is not trained on, to compare before and after",
        ge=0,
        le=0.9,
    )
    eval_episodes: int = setting(
        192,
        "the number of responses to held-out prompts that are sampled before and after training",
        ge=0,
        le=MOST_ROWS,
        may_change=True,
    )
    log_with: tuple[str, ...] = setting(
        (), "the trackers to send the metrics to", choices=("tensorboard", "wandb"), may_change=True
    )
    online: _online.OnlineSettings = group()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.online.labeling.labeler and self.reward.reward:
            raise UserValueError("give --labeler or --reward, not both: the labels make the reward")
        if self.online.labeling.labeler and (self.partners.tool or self.partners.environment):
            raise UserValueError("--labeler compares single replies, not episodes: give --reward")

    @classmethod
    def preset_values(cls, name: str) -> Mapping[str, Any]:
        return PRESETS[name] | _online.preset_values(name)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "TrainSettings":
        return super().of(adapter_defaults(values.get("preset"), values) | dict(values))

    def in_use(self) -> dict[str, Any]:
        unused = {} if self.online.labeling.labeler else flattened(self.online)
        return {name: value for name, value in flattened(self).items() if name not in unused}
