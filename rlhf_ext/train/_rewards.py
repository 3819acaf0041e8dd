"""Scores: checking those of any reward, and the default one."""

from typing import Any

import torch
from torch import Tensor


def checked_scores(given: Any, responses: list[str]) -> Tensor:
    try:
        scores = torch.as_tensor(given, dtype=torch.float32).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the reward must return numbers, got {given!r:.80}") from error
    if scores.shape != (len(responses),):
        raise ValueError(
            f"the reward must return one score per response, shape [{len(responses)}], "
            f"got {list(scores.shape)}"
        )
    if not scores.isfinite().all():
        row = int(scores.isfinite().int().argmin())
        raise ValueError(
            f"the reward must be finite, got {scores[row].item()} for {responses[row]!r}"
        )
    return scores


class Sentiment:
    """A classifier's log-odds that prompt and response together are positive."""

    MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model.eval()
        self._tokenizer = tokenizer
        tokenizer.truncation_side = "left"  # The response matters most.

    @torch.no_grad()
    def __call__(self, prompts: list[str], responses: list[str]) -> Tensor:
        texts = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
        inputs = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        logits = self._model(**inputs.to(self._model.device)).logits
        labels = self._model.config.label2id
        return logits[:, labels["POSITIVE"]] - logits[:, labels["NEGATIVE"]]
