"""What the loop asks of a way to estimate advantages."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from rlhf_ext._errors import UserValueError
from rlhf_ext._runs import Ranks
from rlhf_ext.train._rollout import Rollout


class Estimator(abc.ABC):
    """Turns rewards into advantages. Only one with a critic needs more than `estimate`."""

    has_critic: ClassVar[bool] = False
    kl_in_loss: ClassVar[bool] = False  # Otherwise the KL penalty is in the rewards.
    smallest_group: ClassVar[int] = 1

    def __init__(self, config: Any, ranks: Ranks, critic: Any) -> None:
        self.config, self.ranks, self.critic = config, ranks, critic

    @classmethod
    def of(cls, config: Any, ranks: Ranks, critic: Any) -> "Estimator":
        """The estimator for those settings."""
        return cls(config, ranks, critic)

    @property
    def state(self) -> Mapping[str, Tensor]:
        """The tensors to save in a checkpoint, and to load into."""
        return {}

    @abc.abstractmethod
    def estimate(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        """Fills in the advantages and returns. `unpaid` marks the rows to bootstrap."""

    def from_values(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        """The same, from the rollout's rewards and values exactly as they are."""
        raise UserValueError("a rollout's values cannot be changed, as this run has no critic")

    def metrics(self, rollout: Rollout) -> dict[str, float]:
        """What to log about the estimate, over all ranks."""
        return {}

    def begin_update(self, rollout: Rollout) -> Tensor:
        """Starts a step, and returns the advantages as the policy loss takes them."""
        return rollout.advantages

    def loss(
        self, hidden: Tensor, old: Rollout, at: Any, last_epoch: bool, **reduction: Any
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """What to add to the loss of the micro-batch `at`, if anything, and its metrics."""
        return None, {}

    def end_update(self, episodes: int) -> None:  # noqa: B027
        """Ends a step on that many responses, over all ranks."""


class NoAdvantages(Estimator):
    """For a run that has only a teacher. Its rewards and advantages stay 0."""

    kl_in_loss = True

    def estimate(self, rollout: Rollout, unpaid: Tensor) -> Rollout:
        return rollout
