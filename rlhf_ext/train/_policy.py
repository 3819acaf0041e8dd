"""A causal language model with a value head: sampling from it, and judging what it sampled.

The log-prob and the value of a token both come from the position before it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext import linear_logprobs, token_logprobs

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
        self.model = model.eval()
        self.temperature = temperature
        width = model.get_output_embeddings().weight.shape[1]
        self.value_head = nn.Linear(width, 1, device=model.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self.head_is_linear = _head_is_linear(model)

    def forward(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """The log-prob of each response token, and the value before it."""
        tokens = torch.cat([episodes.prompt_tokens, episodes.tokens[:, :-1]], -1)
        seen = torch.cat([episodes.prompt_mask, episodes.mask[:, :-1]], -1)
        last, fused = episodes.tokens.shape[1], self.head_is_linear
        hidden, logits, _ = self._run(tokens, seen, last, skip_head=fused, use_cache=False)
        targets, temperature = (episodes.tokens, episodes.mask), self.temperature
        if fused:
            head = self.model.get_output_embeddings()
            logprobs = linear_logprobs(
                hidden, head.weight, *targets, bias=head.bias, temperature=temperature
            )
        else:
            logprobs = token_logprobs(logits, *targets, temperature=temperature)
        return logprobs, self._values(hidden)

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
        hidden, logits, cache = self._run(prompt_tokens, seen, 1, use_cache=True)
        if not cache:
            raise ValueError(f"{type(self.model).__name__} has no key-value cache to sample with")
        steps = []
        for _ in range(limit):
            probabilities = (logits[:, 0].float() / self.temperature).softmax(-1)
            token = torch.multinomial(probabilities, 1, generator=generator)
            logprob = token_logprobs(logits, token, going, temperature=self.temperature)
            steps.append((token, going, logprob, self._values(hidden)))
            seen = torch.cat([seen, going], -1)
            going = going & ~torch.isin(token, ending_ids)
            if not going.any():
                break
            hidden, logits, cache = self._run(token, seen, 1, use_cache=True, **cache)

        tokens, mask, logprobs, values = (torch.cat(part, -1) for part in zip(*steps, strict=True))
        truncated = going[:, 0]
        at_eos = (torch.isin(tokens, eos_ids) & mask).any(-1)
        stops = [
            "length" if cut else "eos" if eos else "stop_token"
            for cut, eos in zip(truncated.tolist(), at_eos.tolist(), strict=True)
        ]
        episodes = Episodes(prompt_tokens, prompt_mask, tokens, mask, stops)
        return Sample(episodes, logprobs, values, truncated, self._values(hidden)[:, 0])

    def _values(self, hidden: Tensor) -> Tensor:
        return self.value_head(hidden.float()).squeeze(-1)

    def _run(
        self, tokens: Tensor, seen: Tensor, last: int, skip_head: bool = False, **caching: object
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The head's input and the logits at the `last` positions, and the cache.

        `seen` covers the cached positions too.
        """
        inputs = []

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            inputs.append(args[0][:, -last:])
            return inputs[0][:, :0] if skip_head else inputs[0]

        positions = (seen.cumsum(-1) - 1).clamp(min=0)  # Left padding must not shift them.
        with self.model.get_output_embeddings().register_forward_pre_hook(narrow):
            output = self.model(
                input_ids=tokens,
                attention_mask=seen.long(),
                position_ids=positions[:, -tokens.shape[1] :],
                **caching,
            )
        cache = {name: held for name, held in output.items() if name in _CACHE_NAMES}
        return inputs[0], output.logits, cache


@torch.no_grad()
def _head_is_linear(model: Any) -> bool:
    """Whether the logits are the output layer's product and nothing more: no cap, scale or adapter.

    Seen from a run, since every family of models names such things differently in its config.
    """
    head, calls = model.get_output_embeddings(), []
    with head.register_forward_hook(lambda _, args, output: calls.append((args[0], output))):
        logits = model(input_ids=torch.ones(1, 1, dtype=torch.long, device=model.device)).logits
    if len(calls) != 1:
        raise ValueError(f"{type(model).__name__} must call its output layer once a forward pass")
    hidden, output = calls[0]
    # A cap changes no bit of a small logit, but makes a new tensor; an in-place scale the reverse.
    return (
        type(head) is nn.Linear
        and logits is output
        and torch.equal(logits, nn.functional.linear(hidden, head.weight, head.bias))
    )
