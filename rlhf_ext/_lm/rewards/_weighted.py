"""The score of a response: the weighted sum of one or more rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_ext._data import Prompt, PromptLike, warn_of_unused
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.generation._completion import Completion
from rlhf_ext._lm.rewards._calling import Call, Reward, checked_scores
from rlhf_ext._lm.rewards._classifier import Classifier


class Scores(NamedTuple):
    """Scores for each response, in float64. NaN says that it was not judged."""

    total: Tensor
    parts: dict[str, Tensor]  # Each named reward's, before its weight.

    def by_row(self) -> list[dict[str, float]]:
        """The parts of each response's score."""
        columns = {name: scores.tolist() for name, scores in self.parts.items()}
        return [{name: x[row] for name, x in columns.items()} for row in range(len(self.total))]


class Rewards:
    """One reward, several by name, or none. Training, evaluation and judging all score through it.

    Args:
        weights: in the rewards' order. By default all are 1.
        with_environments: each response is an episode that had an environment.
        environment_reward: the name of the environment's own reward, if it has one. That reward is
            the last, and its weight may be left out.
    """

    def __init__(
        self,
        reward: Reward | Mapping[str, Reward] | None,
        weights: Sequence[float] = (),
        with_environments: bool = False,
        environment_reward: str | None = None,
    ) -> None:
        named: Mapping[str, Reward] = {}
        if isinstance(reward, Mapping):
            if not (named := reward) or {"score", environment_reward} & {*named}:
                taken = f" or {environment_reward}" if environment_reward else ""
                raise UserValueError(
                    f"reward must name at least one function, and none of them score{taken}"
                )
        elif reward is not None:
            named = {_name_of(reward) or ("reward" if environment_reward else ""): reward}
        self._calls = {
            name: Call(one, f"the reward {name}".rstrip(), with_environments)
            for name, one in named.items()
        }
        self._environment_reward = environment_reward
        self.count = len(named) + bool(environment_reward)
        self._is_named = isinstance(reward, Mapping) or self.count > 1
        if weights and len(weights) not in (len(named), self.count):
            raise UserValueError(
                f"reward_weights must have a number for each of the {self.count} rewards, "
                f"got {len(weights)}"
            )
        self._weights = [*weights, *[1.0] * (self.count - len(weights))]

    @property
    def classifiers(self) -> list[Classifier]:
        return [x.reward for x in self._calls.values() if isinstance(x.reward, Classifier)]

    def columns(self, prompts: Sequence[PromptLike]) -> dict[str, list[Any]]:
        """The cells of every column that a reward takes. A row that lacks one has None."""
        return {k: x for call in self._calls.values() for k, x in call.columns(prompts).items()}

    def prepared(self, prompts: Sequence[PromptLike], used: Sequence[str] = ()) -> list[PromptLike]:
        """The prompts, each with every column that a reward takes, so that all batches call alike.

        Warns of other columns that are not `used`. Preparing the result again does not warn.
        """
        columns, prepared = self.columns(prompts), list[PromptLike]()
        warn_of_unused(prompts, [*columns, *used])
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, Prompt):
                own = {name: cells[index] for name, cells in columns.items()}
                prompt = replace(prompt, columns={**prompt.columns, **own}, unused=())
            prepared.append(prompt)
        return prepared

    def __call__(self, prompts: Sequence[PromptLike], completions: Sequence[Completion]) -> Scores:
        if not self.count:
            return Scores(torch.zeros(len(prompts), dtype=torch.float64), {})
        parts = {name: call(prompts, completions) for name, call in self._calls.items()}
        if name := self._environment_reward:
            given = [one.outcome and one.outcome.score for one in completions]
            texts = [one.text for one in completions]
            parts[name] = checked_scores(f"{name}.get_reward", given, prompts, texts)
        table = torch.stack(list(parts.values()), 1)
        total = (table * table.new_tensor(self._weights)).nansum(1)
        return Scores(
            total.masked_fill(table.isnan().all(1), torch.nan), parts if self._is_named else {}
        )


def _name_of(reward: object) -> str:
    name = getattr(reward, "__name__", "")
    return name if name.isidentifier() and name != "reward" else ""
