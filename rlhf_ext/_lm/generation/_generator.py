"""Our own `Generator`, which samples from exactly softmax(logits / temperature).

It avoids `generate`: a top-k or minimum length in the model's generation config would sample from
another distribution than the one whose log-probs PPO uses, and make the KL negative.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_ext._lm.generation._decode import decode
from rlhf_ext._lm.generation._interface import Generated
from rlhf_ext._lm.generation._prefill import prefill
from rlhf_ext._lm.generation._stopping import StopRule
from rlhf_ext._lm.models._episodes import by_length, padded
from rlhf_ext._lm.models._model import LanguageModel


@dataclass(frozen=True)
class ModelGenerator:
    """Samples from `policy`, and keeps the log-probs and a critic's values from the same pass."""

    policy: LanguageModel
    rule: StopRule
    critic: Callable[[Tensor], Tensor] | None

    @torch.no_grad()
    def __call__(self, prompts: Sequence[list[int]], seeds: Sequence[str]) -> Generated:
        policy, config, device = self.policy, self.policy.config, self.policy.model.device
        streams = map(random.Random, seeds)
        uniforms = torch.tensor(
            [[stream.random() for _ in range(config.max_response_tokens)] for stream in streams],
            dtype=torch.float32 if device.type == "mps" else torch.float64,
            device=device,
        )
        drawn: dict[int, tuple[Tensor, ...]] = {}
        size = config.sampling_batch_size if policy.takes_padding else 1
        with policy.sampling():
            for group in by_length(list(map(len, prompts)), size, list(map(tuple, prompts))):
                some = self._batch([prompts[i] for i in group], uniforms[group])
                drawn.update(zip(group, zip(*some, strict=True), strict=True))
        columns = zip(*(drawn[i] for i in range(len(prompts))), strict=True)
        return Generated._make(
            pad_sequence(list(rows), batch_first=True) if rows[0].dim() else torch.stack(rows)
            for rows in columns
        )

    def _batch(self, prompts: list[list[int]], uniforms: Tensor) -> Generated:
        tokens, seen = padded(prompts, uniforms.device, "left")
        cached = self.policy.has_cache(tokens.shape[1] + uniforms.shape[1])
        repeats = any(a == b for a, b in itertools.pairwise(prompts))
        first = prefill(self.policy, tokens, seen, cached, repeats)
        critic = self.critic or (lambda hidden: hidden.new_zeros(hidden.shape[:-1]))
        return decode(self.policy, critic, self.rule, (tokens, seen), first, uniforms, cached)
