"""Between the user's strings and the model's tokens."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.train._config import PPOConfig


class Text:
    def __init__(self, model: Any, tokenizer: Any, config: PPOConfig) -> None:
        self._tokenizer = tokenizer
        self._device = model.device
        context = getattr(model.config, "max_position_embeddings", None)
        self._longest_prompt = config.max_prompt_tokens
        if context is not None:
            if config.max_response_tokens >= context:
                raise ValueError(
                    f"max_response_tokens must leave room for a prompt in the model's {context} "
                    f"positions, got {config.max_response_tokens}"
                )
            self._longest_prompt = min(self._longest_prompt, context - config.max_response_tokens)

        declared = model.generation_config.eos_token_id
        eos = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id}
        self.eos_ids = self._tensor(sorted(eos - {None}))
        self.stop_ids = self._tensor(self._tokens_holding(config.stop_strings))

    def _tensor(self, ids: object) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self._device)

    def _tokens_holding(self, strings: Sequence[str]) -> list[int]:
        if not strings:
            return []
        pieces = self._tokenizer.batch_decode([[i] for i in range(len(self._tokenizer))])
        for string in strings:
            if not any(string in piece for piece in pieces):
                raise ValueError(f"stop_strings must each fit in one token, got {string!r}")
        return [i for i, piece in enumerate(pieces) if any(string in piece for string in strings)]

    def tokenize(self, prompts: Sequence[str]) -> list[list[int]]:
        """Raises for any prompt that cannot start a response."""
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__getitem__"):
            raise TypeError(f"prompts must be a sequence of strings, got {type(prompts).__name__}")
        for prompt in prompts:
            if not isinstance(prompt, str):
                raise TypeError(f"prompts must be strings, got a {type(prompt).__name__}")
        if len(prompts) == 0:
            raise ValueError("prompts must not be empty")
        rows: list[list[int]] = self._tokenizer(list(prompts), verbose=False)["input_ids"]
        if [] in rows:
            raise ValueError(f"prompt {rows.index([])} has no tokens: {prompts[rows.index([])]!r}")
        if any(len(row) > self._longest_prompt for row in rows):
            warnings.warn(
                f"Prompts of more than {self._longest_prompt} tokens are cut to their last "
                f"{self._longest_prompt}.",
                stacklevel=1,
            )
        return [row[-self._longest_prompt :] for row in rows]

    def encode(self, prompts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Tokens padded on the left, and their mask. The padding's id never matters."""
        rows = self.tokenize(prompts)
        width = max(map(len, rows))
        tokens = self._tensor([[0] * (width - len(row)) + row for row in rows])
        padding = self._tensor([width - len(row) for row in rows])
        return tokens, torch.arange(width, device=self._device) >= padding.unsqueeze(-1)

    def decode(self, tokens: Tensor, mask: Tensor) -> list[str]:
        lengths = mask.sum(-1).tolist()
        rows = [row[:length] for row, length in zip(tokens.tolist(), lengths, strict=True)]
        return self._tokenizer.batch_decode(rows, skip_special_tokens=True)
