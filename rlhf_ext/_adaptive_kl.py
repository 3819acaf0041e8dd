"""The KL controller of Ziegler et al. 2019."""

import math
from collections.abc import Mapping

from torch import Tensor

from rlhf_ext._arguments import LARGEST, number, positive

_FORMAT_VERSION = 1
_LARGEST_ERROR = 0.2


class AdaptiveKL:
    """Steers the KL penalty `beta` so that the KL per response approaches `target`.

        error = clip(kl / target - 1, -0.2, 0.2)
        beta *= 1 + error * episodes / horizon

    Args:
        beta: the starting coefficient, at least 0.
        target: the KL to aim for, in nats per response.
        horizon: in episodes. Over that many, beta moves by about 20% at most.
    """

    beta: float

    def __init__(self, beta: float, target: float, horizon: float = 10_000) -> None:
        self._set(beta, target, horizon)

    def update(self, kl: float | Tensor, episodes: int) -> None:
        """Updates beta after `episodes` responses, whose summed log-ratios have the mean `kl`."""
        if isinstance(kl, Tensor):
            if kl.numel() != 1:
                raise ValueError(f"kl must be the batch's mean, got shape {list(kl.shape)}")
            kl = kl.item()
        error = number("kl", kl, -math.inf) / self._target - 1
        gain = number("episodes", episodes, 0) / self._horizon
        if gain * _LARGEST_ERROR >= 1:
            raise ValueError(
                f"episodes must be below {self._horizon / _LARGEST_ERROR:g} with a horizon of "
                f"{self._horizon:g}, or beta could change sign, got {episodes}"
            )
        self.beta *= 1 + gain * min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)

    def state_dict(self) -> dict[str, float]:
        """Returns the state as plain numbers, fit for JSON or `torch.save`."""
        return {
            "version": _FORMAT_VERSION,
            "beta": self.beta,
            "target": self._target,
            "horizon": self._horizon,
        }

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restores beta, target and horizon. On an error, nothing changes."""
        if missing := [key for key in self.state_dict() if key not in state]:
            raise ValueError(f"state must come from AdaptiveKL.state_dict(), but lacks {missing}")
        if state["version"] != _FORMAT_VERSION:
            raise ValueError(
                f"state has format version {state['version']}, and this release of rlhf_ext reads "
                f"version {_FORMAT_VERSION}"
            )
        self._set(state["beta"], state["target"], state["horizon"])

    def _set(self, beta: float, target: float, horizon: float) -> None:
        self.beta, self._target, self._horizon = (
            number("beta", beta, 0, LARGEST),
            positive("target", target),
            positive("horizon", horizon),
        )

    def __repr__(self) -> str:
        return f"AdaptiveKL(beta={self.beta}, target={self._target}, horizon={self._horizon})"
