"""Reward models: making, normalising and loading them."""

import contextlib
import math
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext import _lm
from rlhf_ext._data import Prompt, PromptLike, check_version, text_of, turns_of
from rlhf_ext._errors import NotFiniteError, UserValueError
from rlhf_ext._lm import STORED, Classifier, Reward, cut, uses_chat
from rlhf_ext._runs import Ranks
from rlhf_ext._settings import ComputeSettings, RewardSource, SamplingSettings

_FORMAT_VERSION = 2
_NO_LIMIT = 2**31


def _head_of(model: Any) -> nn.Linear:
    *_, head = (m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == 1)
    return head


class RewardModel(Classifier):
    """A classifier with one output, which a gain and an offset turn into the score."""

    def __init__(self, model: Any, tokenizer: Any, config: ComputeSettings) -> None:
        self.stored: dict[str, Any] = getattr(model.config, STORED)
        check_version(model.name_or_path, self.stored.get("format"), _FORMAT_VERSION)
        super().__init__(model, tokenizer, config, chat=self.stored["chat"])
        self.template_options = self.stored.get("chat_template_kwargs", {})

    @classmethod
    def untrained(
        cls, name: str, config: SamplingSettings, device: torch.device, key: object = ""
    ) -> "RewardModel":
        """Loads the language model `name`, and gives it a new, random head with one output."""
        model, tokenizer = _lm.load_with_one_output(name, device)
        head = _head_of(model)
        generator = torch.Generator().manual_seed(
            random.Random(f"{config.seed} {key}").getrandbits(32)
        )
        with torch.no_grad():
            new = torch.randn(head.weight.shape, generator=generator)
            head.weight.copy_(new / math.sqrt(head.in_features + 1))
            if head.bias is not None:
                head.bias.zero_()
        stored = {
            "format": _FORMAT_VERSION,
            "gain": 1.0,
            "offset": 0.0,
            "max_prompt_tokens": config.max_prompt_tokens or _NO_LIMIT,
            "prompt_keep": config.prompt_keep,
            "chat": uses_chat(tokenizer, config),
            "chat_template_kwargs": config.chat_template_kwargs or {},
            "added_head": model.can_generate(),  # Its type has no classifier class.
        }
        setattr(model.config, STORED, stored)
        return cls(model, tokenizer, config)

    @contextlib.contextmanager
    def adapted(self, rank: int | None) -> Iterator[None]:
        """With a `rank`, freezes all but the head and a new adapter, which is merged at the end."""
        seed, head = self.config.seed, _head_of(self.model)
        wrapped = _lm.with_adapter(self.model, rank, seed, head) if rank else None
        yield
        if wrapped:
            wrapped.merge_and_unload()

    def shortened(self, prompt: PromptLike) -> Prompt:
        """The prompt, with each turn cut as it was in training."""
        limits = self.stored["max_prompt_tokens"], self.stored["prompt_keep"]
        turns = [
            t | {"content": cut(self.tokenizer, t["content"], *limits)} for t in turns_of(prompt)
        ]
        return replace(prompt, turns=turns) if isinstance(prompt, Prompt) else Prompt(turns)

    def _tokens(self, prompt: PromptLike, response: PromptLike, **options: Any) -> list[int]:
        prompt = self.shortened(prompt)
        # A policy's response starts with a space, and one in a file often does not.
        if not self.chat and prompt.text[-1:].strip() and text_of(response)[:1].isalnum():
            response = " " + text_of(response)
        return super()._tokens(prompt, response, **options)

    def scores(self, rows: list[list[int]]) -> Tensor:
        return self.stored["gain"] * super().scores(rows) + self.stored["offset"]

    def shared_scores(
        self, prompts: Sequence[PromptLike], responses: Sequence[PromptLike], ranks: Ranks
    ) -> Tensor:
        """Scores the responses, sharing the work among the ranks. Every rank gets all scores."""
        own = self(list(ranks.share(prompts)), list(ranks.share(responses)))
        return torch.tensor(ranks.joined(own.tolist()), dtype=torch.float64)

    def normalize(
        self, prompts: Sequence[PromptLike], responses: Sequence[PromptLike], ranks: Ranks
    ) -> None:
        """Sets the gain and the offset so that these responses score mean 0 and variance 1."""
        self.stored |= {"gain": 1.0, "offset": 0.0}
        scores = self.shared_scores(prompts, responses, ranks)
        mean, spread = scores.mean().item(), scores.std(correction=0).item()
        if not math.isfinite(spread):
            raise NotFiniteError("the reward model's scores are not finite")
        if spread <= 1e-6 * abs(mean):
            raise UserValueError(
                "the starting model's samples all score the same: raise the temperature"
            )
        self.stored |= {"gain": 1 / spread, "offset": -mean / spread}


def as_trained(reward: Reward) -> Reward:
    """Wraps a classifier that is one of our reward models as a `RewardModel`.

    That restores its scale, and its way to cut prompts. Any other reward is returned as it is.
    """
    if isinstance(reward, Classifier) and hasattr(reward.model.config, STORED):
        return RewardModel(reward.model, reward.tokenizer, reward.config)
    return reward


def named_reward(
    source: RewardSource, device: torch.device, config: ComputeSettings, chat: bool
) -> Reward | dict[str, Reward]:
    """Loads the function, classifier or reward model that `source` names, or several by name."""
    named = {k: as_trained(x) for k, x in _lm.load_scorers(source, device, config, chat).items()}
    return named if len(named) > 1 else named.popitem()[1]


def load_reward(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Reward:
    """Loads the result of `rlhf-ext train-reward`, as a reward for `PPOTrainer`."""
    loaded = Classifier.named(os.fspath(path), torch.device(device), ComputeSettings(), None, False)
    if (reward := as_trained(loaded)) is loaded:
        raise UserValueError(f"{path} is a classifier, but not one from `rlhf-ext train-reward`")
    return reward
