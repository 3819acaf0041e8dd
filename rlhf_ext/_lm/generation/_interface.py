"""What a sampler of tokens must do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Generated(NamedTuple):
    """Responses, padded on the right to `[batch, tokens]`. The last two tensors are `[batch]`."""

    tokens: Tensor
    attended: Tensor
    mask: Tensor  # The tokens that the policy wrote.
    logprobs: Tensor
    sampler_logprobs: Tensor  # As whatever drew the tokens reported them.
    values: Tensor  # The critic's, of the state before each token. 0 without a critic.
    truncated: Tensor  # Whether the response was cut off at the length limit.
    final_values: Tensor  # The critic's value after the last token, where truncated.


class Generator(Protocol):
    """Samples a response to each prompt."""

    def __call__(self, prompts: Sequence[list[int]], seeds: Sequence[str]) -> Generated:
        """A row's response should depend on its own ids and seed alone, however it is batched."""
