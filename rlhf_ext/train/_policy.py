"""A causal language model with a value head: sampling from it, and judging what it sampled.

The log-prob and the value of a token both come from the position before it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# transformers has renamed it. A model takes its cache back under the name it gave it.
_CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True)
class Episodes:
    """Prompts padded on the left, and their responses padded on the right."""

    prompt_tokens: Tensor
    prompt_mask: Tensor
    tokens: Tensor
    mask: Tensor  # By position, never by id: padding may well be EOS.
    stops: list[str]  # "eos", "stop_token" or "length".


@dataclass(frozen=True)
class Sample:
    episodes: Episodes
    logprobs: Tensor
    values: Tensor
    truncated: Tensor
    final_values: Tensor  # The critic's value after the last token, where truncated.


class Policy(nn.Module):
    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        width = model.get_output_embeddings().weight.shape[1]
        self.value_head = nn.Linear(width, 1, device=model.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """The log-prob of each response token, and the value before it."""
        tokens = torch.cat([episodes.prompt_tokens, episodes.tokens[:, :-1]], -1)
        seen = torch.cat([episodes.prompt_mask, episodes.mask[:, :-1]], -1)
        logits, values, _ = self._run(tokens, seen, episodes.tokens.shape[1], use_cache=False)
        return self._logprobs(logits, episodes.tokens), values

    @torch.no_grad()
    def sample(
        self,
        prompt_tokens: Tensor,
        prompt_mask: Tensor,
        limit: int,
        eos_ids: Tensor,
        stop_ids: Tensor,
        generator: torch.Generator,
    ) -> Sample:
        """Samples from softmax(logits / temperature) and nothing else.

        Not `generate`: a top-k or minimum length in the model's generation config would sample
        from another distribution than the one whose log-probs PPO uses, and make the KL negative.
        """
        ending_ids = torch.cat([eos_ids, stop_ids])
        going = torch.ones_like(prompt_mask[:, :1])
        seen = prompt_mask
        logits, value, cache = self._run(prompt_tokens, seen, 1, use_cache=True)
        if not cache:
            raise ValueError(f"{type(self.model).__name__} has no key-value cache to sample with")
        steps = []
        for _ in range(limit):
            probabilities = (logits[:, 0].float() / self.temperature).softmax(-1)
            token = torch.multinomial(probabilities, 1, generator=generator)
            steps.append((token, going, self._logprobs(logits, token), value))
            seen = torch.cat([seen, going], -1)
            going = going & ~torch.isin(token, ending_ids)
            if not going.any():
                break
            logits, value, cache = self._run(token, seen, 1, use_cache=True, **cache)

        tokens, mask, logprobs, values = (torch.cat(part, -1) for part in zip(*steps, strict=True))
        truncated = going[:, 0]
        at_eos = (torch.isin(tokens, eos_ids) & mask).any(-1)
        stops = [
            "length" if cut else "eos" if eos else "stop_token"
            for cut, eos in zip(truncated.tolist(), at_eos.tolist(), strict=True)
        ]
        episodes = Episodes(prompt_tokens, prompt_mask, tokens, mask, stops)
        return Sample(episodes, logprobs, values, truncated, value[:, 0])

    def _run(
        self, tokens: Tensor, seen: Tensor, last: int, **caching: object
    ) -> tuple[Tensor, Tensor, dict[str, object]]:
        """Logits and values at the `last` positions, and the cache. `seen` covers the cache too."""
        positions = (seen.cumsum(-1) - 1).clamp(min=0)  # Left padding must not shift them.
        output = self.model(
            input_ids=tokens,
            attention_mask=seen.long(),
            position_ids=positions[:, -tokens.shape[1] :],
            logits_to_keep=last,
            output_hidden_states=True,
            **caching,
        )
        values = self.value_head(output.hidden_states[-1][:, -last:].float()).squeeze(-1)
        cache = {name: held for name, held in output.items() if name in _CACHE_NAMES}
        return output.logits[:, -last:], values, cache

    def _logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        logprobs = (logits.float() / self.temperature).log_softmax(-1)
        return logprobs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
