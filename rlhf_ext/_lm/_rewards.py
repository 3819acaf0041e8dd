"""The type of a reward function, and the check of the scores that one returns."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf_ext._errors import UserTypeError, UserValueError

Reward = Callable[[list[str], list[str]], Tensor | Sequence[float]]


def scores_of(reward: Reward, prompts: list[str], responses: list[str]) -> Tensor:
    """Calls `reward`, checks that it gave one finite score per response, and returns them."""
    given = reward(list(prompts), list(responses))
    try:
        scores = torch.as_tensor(given, dtype=torch.float32).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserTypeError(f"the reward must return numbers, got {given!r:.80}") from error
    if scores.shape != (len(responses),):
        raise UserValueError(
            f"the reward must return one score per response, shape [{len(responses)}], "
            f"got {list(scores.shape)}"
        )
    if not scores.isfinite().all():
        row = int(scores.isfinite().int().argmin())
        raise UserValueError(
            f"the reward must be finite, got {scores[row].item()} for {responses[row]!r}"
        )
    return scores
