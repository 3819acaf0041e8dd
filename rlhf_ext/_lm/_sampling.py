"""Samples responses from exactly softmax(logits / temperature).

It avoids `generate`: a top-k or minimum length in the model's generation config would sample from
another distribution than the one whose log-probs PPO uses, and make the KL negative.
"""

import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_ext import _backend, token_logprobs
from rlhf_ext._errors import NotFiniteError
from rlhf_ext._lm._cache import Cache, keep_rows, skip_padding_check
from rlhf_ext._lm._episodes import Episodes, by_length, padded
from rlhf_ext._lm._model import LanguageModel
from rlhf_ext._lm._text import TextCodec

# On a device, ended rows are looked for only once in this many tokens, as each look waits for it.
_TOKENS_BETWEEN_WAITS = 4


@dataclass(frozen=True)
class Sample:
    """A batch of sampled responses, with their tokens, log-probs and values."""

    episodes: Episodes
    responses: list[str]
    stops: list[str]  # "eos", "stop_token" or "length".
    prompts_cut: int
    logprobs: Tensor
    values: Tensor
    truncated: Tensor
    final_values: Tensor  # The critic's value after the last token, where truncated.


def draw(logits: Tensor, temperature: float, uniforms: Tensor) -> Tensor:
    """Samples a token for each row by inverting the cumulative distribution.

    That takes one random number per token, not one per logit.
    """
    probabilities = (logits.float() / temperature).softmax(-1)
    # In float32 a sum near 1 would swallow the rare tokens.
    edges = probabilities.cumsum(-1, dtype=uniforms.dtype)
    tokens = torch.searchsorted(edges, uniforms * edges[:, -1:], right=True)
    return tokens.clamp(max=logits.shape[-1] - 1)  # Only NaN gets past the end.


def _no_critic(hidden: Tensor) -> Tensor:
    return hidden.new_zeros(hidden.shape[:-1])


class Sampler:
    """Samples responses, and keeps their log-probs and a critic's values from the same pass."""

    def __init__(
        self,
        policy: LanguageModel,
        tokenizer: Any,
        critic: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._critic = critic or _no_critic
        self.policy, self._config = policy, policy.config
        self.text = TextCodec(policy.model, tokenizer, self._config)
        self._eos = sorted(self.text.eos) if self._config.stop_at_eos else []
        self._stops = self.text.tokens_holding(self._config.stop_strings)

    @torch.no_grad()
    def __call__(
        self, prompts: list[str], key: object, first: int = 0, grouped: bool = False
    ) -> Sample:
        """Samples a response to each prompt.

        Row i's random numbers depend on the seed, `key` and `first + i` alone, so a batch gets the
        same responses however it is split over passes and processes. `grouped` says that prompts
        repeat, and are worth reading only once.
        """
        config, device = self._config, self.policy.model.device
        rows, cuts = zip(*map(self.text.encode, prompts), strict=True)
        streams = (random.Random(f"{config.seed} {key} {first + i}") for i in range(len(rows)))
        uniforms = torch.tensor(
            [[stream.random() for _ in range(config.max_response_tokens)] for stream in streams],
            dtype=torch.float32 if device.type == "mps" else torch.float64,
            device=device,
        )

        drawn: dict[int, tuple[Tensor, ...]] = {}
        size = self.policy.rows_at_once(config.sampling_batch_size)
        with self.policy.sampling():
            for group in by_length([len(row) for row in rows], size):
                start = padded([rows[i] for i in group], device, "left")
                results = self._continue(*start, uniforms[group], grouped)
                drawn.update(zip(group, zip(*results, strict=True), strict=True))
        columns = zip(*(drawn[i] for i in range(len(rows))), strict=True)
        tokens, mask, logprobs, values, truncated, final_values = (
            pad_sequence(list(column), batch_first=True) for column in columns
        )
        if not logprobs.isfinite().all():
            raise NotFiniteError("the model's logits are not finite")

        ids = [row[:n] for row, n in zip(tokens.tolist(), mask.sum(-1).tolist(), strict=True)]
        stops = [
            "length" if cut_off else "eos" if row[-1] in self._eos else "stop_token"
            for row, cut_off in zip(ids, truncated[:, 0].tolist(), strict=True)
        ]
        if not self._eos and sum(not self.text.eos.isdisjoint(row) for row in ids) > len(ids) / 2:
            warnings.warn(
                "Most responses go on after EOS. If that is how they end, set stop_at_eos.",
                stacklevel=1,
            )
        episodes = Episodes(*padded(rows, device, "left"), tokens, mask)
        texts = self.text.continuations(rows, ids)
        return Sample(
            episodes, texts, stops, sum(cuts), logprobs, values, truncated[:, 0], final_values[:, 0]
        )

    def _read_prompts(
        self, tokens: Tensor, seen: Tensor, grouped: bool, cached: bool
    ) -> tuple[Tensor, Tensor, Cache]:
        policy = self.policy
        if not (grouped and policy.drops_rows):
            return policy.run(tokens, seen, 1, use_cache=cached)
        distinct, rows = tokens.masked_fill(~seen, -1).unique_consecutive(
            dim=0, return_inverse=True
        )
        hidden, logits, cache = policy.run(
            distinct.clamp(min=0), distinct >= 0, 1, use_cache=cached
        )
        keep_rows(cache, rows)
        return hidden[rows], logits[rows], cache

    def _continue(
        self, tokens: Tensor, seen: Tensor, uniforms: Tensor, grouped: bool
    ) -> tuple[Tensor, ...]:
        """Samples one padded batch. Rows that have ended leave it.

        Returns each token's id, mask, log-prob and value, then each row's truncated flag and last
        value.
        """
        policy, config, count = self.policy, self._config, len(tokens)
        look_every = 1 if _backend.on_host(tokens) else _TOKENS_BETWEEN_WAITS
        cached = policy.has_cache(tokens.shape[1] + uniforms.shape[1])
        hidden, logits, cache = self._read_prompts(tokens, seen, grouped, cached)
        if look_every > 1:
            skip_padding_check(cache)
        # Lookup tables, since `isin` with many stop tokens sorts them and waits for the device.
        ids = torch.arange(logits.shape[-1], device=tokens.device)
        early, late = (
            torch.isin(ids, ids.new_tensor(ends)) for ends in (self._eos, self._eos + self._stops)
        )

        rows, going = torch.arange(count, device=tokens.device), torch.ones_like(seen[:, :1])
        steps = []
        for index in range(uniforms.shape[1]):
            token = draw(logits[:, 0], config.temperature, uniforms[:, index : index + 1])
            logprob = token_logprobs(logits, token, going, temperature=config.temperature)
            steps.append((rows, token, going, logprob.float(), self._critic(hidden)))
            seen = torch.cat([seen, going], -1)
            going = going & ~(early if index < config.stop_from else late)[token]
            # A model with no cache to rely on reads the whole text again.
            tokens, cache = (token, cache) if cached else (torch.cat([tokens, token], -1), {})
            if (index + 1) % look_every == 0:
                left = going[:, 0].nonzero()[:, 0]
                if len(left) == 0:
                    break
                if len(left) < len(rows) and policy.drops_rows:
                    rows, tokens, seen, going, uniforms = (
                        x[left] for x in (rows, tokens, seen, going, uniforms)
                    )
                    keep_rows(cache, left)
            hidden, logits, cache = policy.run(tokens, seen, 1, use_cache=cached, **cache)

        per_token = _by_row(count, steps)
        longest = int(per_token[1].sum(-1).max())
        per_row = _by_row(count, [(rows, going, self._critic(hidden))])
        return *(x[:, :longest] for x in per_token), *per_row


def _by_row(count: int, steps: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Joins steps of (rows, *columns) into `[count, steps]` tensors, with 0 for absent rows."""
    rows, *columns = zip(*steps, strict=True)
    at = torch.cat(rows), torch.cat([torch.full_like(some, i) for i, some in enumerate(rows)])
    joined = (torch.cat(column)[:, 0] for column in columns)
    return [x.new_zeros(count, len(steps)).index_put_(at, x) for x in joined]
