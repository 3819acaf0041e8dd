"""The reward of a run with a labeler: its latest reward model."""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlhf_ext._data import PromptLike, read_json, replacing
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import Classifier, Reward, write_model
from rlhf_ext._runs import MODEL, SUMMARY, Run, check_seal, seal
from rlhf_ext.feedback import _labels, _reward
from rlhf_ext.feedback._labelers import (
    REWARD,
    Judge,
    check_store,
)
from rlhf_ext.feedback._online._schedule import OnlineSettings
from rlhf_ext.train import PPOConfig

FILES = (_labels.STORE_FILE, REWARD)


class OnlineReward:
    """A reward that scores with the latest reward model, for a run with a labeler."""

    reads_conversations = True

    def __init__(self, run: Run, settings: OnlineSettings, config: PPOConfig, chat: bool) -> None:
        self.run, self.settings = run, settings
        self.judge = Judge(settings.labeling, config, chat, run.ranks.device)
        self.summary: dict[str, Any] = {"round": -1}  # Of the latest model's training.
        self._model: Reward | None = None
        run.check_same_weights(labeler=self.judge.model)
        folder = run.out / REWARD
        if run.ranks.is_main:
            check_store(run)
            check_seal(folder)
        if folder.exists():
            self.summary = read_json(folder / SUMMARY)
            if self.summary.get("run", run.facts["id"]) != run.facts["id"]:
                raise UserValueError(f"{folder} is another run's: delete it to make it again")
            loaded = Classifier.named(str(folder), run.ranks.device, config, None, chat)
            self._model = _reward.as_trained(loaded)

    def __call__(
        self, prompts: list[PromptLike], responses: list[str]
    ) -> Tensor | Sequence[float | None]:
        assert self._model is not None, "the first `catch_up` trains it"
        return self._model(prompts, responses)

    def replace(self, model: _reward.RewardModel, summary: dict[str, Any]) -> None:
        """Makes `model` the latest, here and in the run's folder."""
        self._model, self.summary = model, summary | {"run": self.run.facts["id"]}

        def save() -> None:
            with replacing(self.run.out / REWARD) as new:
                write_model(model.model, model.tokenizer, new / MODEL)
                (new / SUMMARY).write_text(json.dumps(self.summary, indent=2) + "\n", "utf-8")
                seal(new)

        self.run.ranks.on_main(save)
