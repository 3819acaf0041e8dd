"""`rlhf-ext train-reward`."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from rlhf_ext.feedback import _fitting
from rlhf_ext.feedback._label_files import read_labels
from rlhf_ext.feedback._reward_model import RewardModel
from rlhf_ext.feedback._settings import RewardTraining
from rlhf_ext.feedback._writer import Writer
from rlhf_ext.train import _models
from rlhf_ext.train._folder import CHECKPOINT, MODEL, SUMMARY
from rlhf_ext.train._job import Job
from rlhf_ext.train._policy import Policy
from rlhf_ext.train._sampling import Sampler
from rlhf_ext.train._signals import stop_requests


class RewardRun(Job[RewardTraining]):
    @functools.cached_property
    def _gpt2(self) -> Any:
        """The model's own tokenizer if it is GPT-2's, which saves a download."""
        own = _models.load_tokenizer(self.model_name)
        is_gpt2 = own.convert_ids_to_tokens([13, 198]) == [".", "Ċ"] and own.eos_token_id == 50256
        return own if is_gpt2 else _models.load_tokenizer("openai-community/gpt2")

    def _decode(self, ids: list[int]) -> str:
        return self._gpt2.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def work(self) -> int:
        settings, ranks = self.settings, self.ranks
        if not settings.labels:
            raise ValueError("--labels is required: the file of preferences")
        with ranks.together():
            labels = read_labels(Path(settings.labels), self._decode)
            data = _fitting.Data.of(labels, settings.held_out, settings.seed)
        self.claim()
        self.check_same("labels", map(dataclasses.astuple, labels))
        if self.is_finished():
            return 0

        self.say(f"Training a reward model from {self.model_name} on {ranks.device.type}.")
        samples = self._starting_samples([label.prompt for label in labels])
        with ranks.together():
            reward = RewardModel.untrained(self.model_name, settings, ranks.device)
        self.write_config()
        with stop_requests(ranks) as stop:
            saving = self.out / CHECKPOINT, settings.save_every
            summary = _fitting.fit(reward, data, samples, settings, ranks, stop, *saving)
            if summary is None:
                return stop()
            ranks.on_main(lambda: _models.export(reward.model, reward.tokenizer, self.out / MODEL))
            self.write(SUMMARY, json.dumps(summary, indent=2) + "\n")
            ranks.on_main(lambda: (self.out / CHECKPOINT).unlink(missing_ok=True))
        self.say(f"{_fitting.described(summary)}\nTo use it: rlhf-ext train --reward {self.out}")
        return 0

    def _starting_samples(self, prompts: list[str]) -> _fitting.Samples:
        with self.ranks.together():
            model, tokenizer = self.load_model()
            writer = Writer(Sampler(Policy(model, self.settings), tokenizer), self.ranks)
        return _fitting.starting_samples(writer, prompts, self.settings.normalization_samples)
