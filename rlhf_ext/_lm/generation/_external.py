"""A `Generator` whose responses come from the user's function, such as an inference engine."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_ext import hf
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._episodes import Episodes, padded
from rlhf_ext._lm.models._model import LanguageModel
from rlhf_ext._runs import users_code

Generate = Callable[[list[list[int]]], Sequence[Mapping[str, Any]]]
_KEYS = ("tokens", "truncated", "mask", "logprobs")


@dataclass(frozen=True)
class ExternalGenerator:
    """Checks what `generate` returns, and computes the policy's log-probs and values for it."""

    generate: Generate
    policy: LanguageModel
    critic: Callable[[Tensor], Tensor] | None

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[list[int]], seeds: Sequence[str], turns: hf.Turns | None = None
    ) -> hf.Drawn:
        assert turns is None, "the function runs any turns itself"
        name, device = (
            f"generate ({getattr(self.generate, '__name__', 'f')})",
            self.policy.model.device,
        )
        with users_code(name):
            given = self.generate([list(prompt) for prompt in prompts])
        if not isinstance(given, Sequence) or len(given) != len(prompts):
            got = len(given) if isinstance(given, Sequence) else type(given).__name__
            raise UserValueError(f"{name} must return a list of {len(prompts)} mappings, got {got}")
        rows = []
        for row, (prompt, response) in enumerate(zip(prompts, given, strict=True)):
            try:
                rows.append(self._checked(response, len(prompt)))
            except (TypeError, ValueError, RuntimeError) as error:
                raise UserValueError(f"{name}, row {row}: {error}") from error
        tokens, mask, theirs = (
            pad_sequence(list(column), True).to(device) for column in zip(*rows, strict=True)
        )
        truncated = torch.tensor([bool(response["truncated"]) for response in given], device=device)
        at = torch.arange(tokens.shape[1], device=device)
        attended = at < at.new_tensor([len(row[0]) for row in rows])[:, None]
        episodes = Episodes(*padded(prompts, device, "left"), tokens, attended, mask)

        logprobs, values = torch.zeros(2, *tokens.shape, device=device)
        final_values = torch.zeros(len(tokens), device=device)
        for place, some in episodes.split(self.policy.config.micro_batch_size):
            output = self.policy.forward(some, with_ends=bool(self.critic))
            logprobs[place] = output.logprobs.float()
            if self.critic:
                values[place] = self.critic(output.hidden)
                final_values[place[0]] = self.critic(output.final_hidden)
        return hf.Drawn(
            tokens=tokens,
            attended=attended,
            mask=mask,
            logprobs=logprobs,
            sampler_logprobs=theirs.where(~theirs.isnan(), logprobs) * mask,
            values=values * mask,
            truncated=truncated,
            final_values=final_values.where(truncated, 0),
        )

    def _checked(self, response: Any, prompt: int) -> tuple[Tensor, Tensor, Tensor]:
        """A response's tokens, its mask, and the sampler's log-probs or NaN."""
        if not isinstance(response, Mapping) or not {*_KEYS[:2]} <= {*response} <= {*_KEYS}:
            got = ", ".join(response) if isinstance(response, Mapping) else type(response).__name__
            raise ValueError(
                f"expected tokens, truncated, and at most mask and logprobs, got {got}"
            )
        if response["truncated"] not in (True, False):
            raise ValueError(f"truncated must be true or false, got {response['truncated']!r:.40}")
        tokens, model = torch.as_tensor(response["tokens"]).cpu(), self.policy.model
        if tokens.dim() != 1 or not len(tokens) or tokens.is_floating_point():
            raise ValueError(
                f"tokens must be a list of one or more ids, got {tokens.tolist()!r:.60}"
            )
        size, context = model.config.get_text_config().vocab_size, hf.context_of(model)
        if len(wrong := tokens[(tokens < 0) | (tokens >= size)]):
            raise ValueError(f"tokens must be from 0 to {size - 1}, got {int(wrong[0])}")
        if context and prompt + len(tokens) > context:
            raise ValueError(
                f"its {len(tokens)} tokens and the prompt pass the {context} positions"
            )

        def per_token(key: str, usual: float) -> Tensor:
            listed = [usual] * len(tokens) if response.get(key) is None else response[key]
            found = torch.tensor([math.nan if x is None else float(x) for x in listed])
            if len(found) != len(tokens):
                raise ValueError(
                    f"{key} must have {len(tokens)} entries, as tokens has, got {len(found)}"
                )
            return found

        mask, logprobs = per_token("mask", 1), per_token("logprobs", math.nan)
        if len(wrong := mask[(mask != 0) & (mask != 1)]):
            raise ValueError(f"mask must hold 0 or 1, got {float(wrong[0])}")
        wrong = logprobs[(mask == 1) & ~(logprobs.isfinite() & (logprobs < 1e-3))]
        if len(wrong) and response.get("logprobs") is not None:
            raise ValueError(f"logprobs must be finite and at most 0, got {float(wrong[0])}")
        return tokens.long(), mask.bool(), logprobs.where(mask == 1, 0)
