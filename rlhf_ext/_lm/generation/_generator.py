"""Our own `Generator`, which draws as `hf.sample` does, and also keeps a critic's values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf_ext import hf
from rlhf_ext._lm.models._episodes import padded
from rlhf_ext._lm.models._model import LanguageModel
from rlhf_ext._lm.models._running import running
from rlhf_ext._lm.text._codec import TextCodec
from rlhf_ext._settings import SamplingSettings


def stop_rule(text: TextCodec, config: SamplingSettings) -> hf.StopRule:
    """Where a response ends: at EOS, at the template's end of a turn, or at a stop string."""
    strings = dict.fromkeys(config.stop_strings, config.stop_from)
    if config.stop_at_eos and text.template and text.template.stop_string:
        strings[text.template.stop_string] = 0
    return hf.StopRule(text.eos if config.stop_at_eos else (), strings, text.tokenizer)


@dataclass(frozen=True)
class ModelGenerator:
    """Samples from `policy`, and keeps the log-probs and a critic's values from the same pass."""

    policy: LanguageModel
    rule: hf.StopRule
    critic: Callable[[Tensor], Tensor] | None
    top_p: float | None

    def __call__(
        self, prompts: Sequence[list[int]], seeds: Sequence[str], turns: hf.Turns | None = None
    ) -> hf.Drawn:
        model, config = self.policy.model, self.policy.config
        request = hf.Request(
            max_new_tokens=config.max_response_tokens,
            rule=self.rule,
            temperature=config.temperature,
            filters={"top_p": self.top_p},
            seeds=seeds,
            max_rows=config.sampling_batch_size,
            value_head=self.critic,
            turns=turns,
        )
        batch = hf.Batch(*padded(prompts, torch.device("cpu"), "right"), None)
        with running(model, config.bf16):
            return hf.draw(hf.Model(model), batch, request)
