"""What a sampler of tokens must do."""

from collections.abc import Sequence
from typing import Protocol

from rlhf_ext import hf


class Generator(Protocol):
    """Samples a response to each prompt."""

    def __call__(
        self, prompts: Sequence[list[int]], seeds: Sequence[str], turns: hf.Turns | None = None
    ) -> hf.Drawn:
        """A row's response should depend on its own ids and seed alone, however it is batched."""
