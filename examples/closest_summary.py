"""A labeler for summaries: it picks the one whose embedding is closest to the post's.

rlhf-ext train --preset tldr --labeler examples/closest_summary.py:pick ...
"""

import functools
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@functools.cache
def _loaded() -> tuple[Any, Any]:
    return AutoModel.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)


@torch.no_grad()
def _embedded(texts: list[str]) -> torch.Tensor:
    model, tokenizer = _loaded()
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = model(**inputs).last_hidden_state * inputs["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize(states.sum(1))


def pick(prompt: str, responses: list[str]) -> int:
    return int((_embedded(responses) @ _embedded([prompt])[0]).argmax())
