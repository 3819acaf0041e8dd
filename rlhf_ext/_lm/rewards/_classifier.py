"""A sequence classifier of transformers as a reward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import hf
from rlhf_ext._data import PromptLike, as_prompts, options_of, place_of, text_of, turns_of
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models import _loading
from rlhf_ext._lm.models._episodes import padded
from rlhf_ext._lm.models._running import running
from rlhf_ext._lm.rewards import _heads
from rlhf_ext._lm.text._chat import ChatTemplate
from rlhf_ext._settings import ComputeSettings

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STORED = "rlhf_ext"  # The key of our own reward models in config.json.
_ROWS_AT_ONCE = 16


def _index_of(label: str | None, labels: list[str]) -> int:
    folded = [name.casefold() for name in labels]
    if label is None and len(labels) == 1:
        return 0
    if label is None and folded == ["label_0", "label_1"]:
        return 1
    if (wanted := (label or "positive").casefold()) not in folded:
        raise UserValueError(
            f"reward_label must be one of {', '.join(labels)}, got {label or 'none'}"
        )
    return folded.index(wanted)


class Classifier:
    """Scores a prompt and its response together with a sequence classifier.

    The score is the log-odds of one label, or the model's output as it is if it has only one.
    """

    reads_conversations = True

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        config: ComputeSettings,
        label: str | None = None,
        chat: bool = False,
    ) -> None:
        """Wraps a loaded model. `chat` says that responses answer prompts, not continue them."""
        self.model, self.tokenizer, self.config, self.chat = model, tokenizer, config, chat
        self._template = ChatTemplate(tokenizer) if chat and tokenizer.chat_template else None
        self.template_options: dict[str, Any] = {}
        self._index = _index_of(label, [name for _, name in sorted(model.config.id2label.items())])
        # RoBERTa's first two positions are not for tokens, which only its tokenizer knows.
        self.longest = min(hf.context_of(model) or 2**31, tokenizer.model_max_length)
        tokenizer.truncation_side = "left"  # The response matters most.
        known = (
            getattr(model.config.get_text_config(), "pad_token_id", None),
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
            0,
        )
        self._for_no_text = next(i for i in known if i is not None)

    @classmethod
    def named(
        cls, name: str, device: torch.device, config: ComputeSettings, label: str | None, chat: bool
    ) -> "Classifier":
        """Loads the classifier with that name or folder."""
        if getattr(_loading.config_of(name), STORED, {}).get("added_head"):
            model, tokenizer = _heads.load_with_saved_head(name, device)
        else:
            model, tokenizer = _loading.load(_loading.CLASSIFIER, name, device)
        # Weights may stay where the file has them, and a product's rounding depends on their
        # alignment. A loaded model must give the bits that it gave before it was saved.
        for weight in model.parameters():
            if weight.data_ptr() % 64:
                weight.data = weight.data.clone()
        return cls(model, tokenizer, config, label, chat)

    def _tokens(self, prompt: PromptLike, response: PromptLike, **options: Any) -> list[int]:
        text = text_of(prompt) + ("\n" if self.chat else "") + text_of(response)
        if template := self._template:
            turns = [*turns_of(prompt), *turns_of(response, "assistant")]
            text = template.render(turns, self.template_options | {**options_of(prompt)})
        return self.tokenizer(text, add_special_tokens=not template, **options)["input_ids"]

    def encode(self, prompt: PromptLike, response: PromptLike) -> list[int]:
        """Tokenises a prompt and its response as one text. A long one keeps its end."""
        ids = self._tokens(prompt, response, truncation=True, max_length=self.longest)
        return ids or [self._for_no_text]

    def check_fits(
        self, prompt: PromptLike, index: int, response: PromptLike = "", room: int = 0
    ) -> None:
        """Raises unless the model reads all of `prompt` and `response`, and `room` tokens more."""
        if (needed := len(self._tokens(prompt, response, verbose=False)) + room) > self.longest:
            raise UserValueError(
                f"{place_of(prompt, index)}: with its response it takes {needed} tokens, and "
                f"{self.model.name_or_path or 'the classifier'} reads {self.longest}. Shorten "
                "it, or set max_prompt_tokens to have it cut"
            )

    def _logits(self, rows: list[list[int]]) -> Tensor:
        batch = padded(rows, torch.device("cpu"), "right")
        if self.model.can_generate():  # It has the head that `_heads` adds.
            return self.model.score(hf.final_states(hf.Model(self.model), *batch))
        return hf.scores(self.model, *batch)

    def scores(self, rows: list[list[int]]) -> Tensor:
        """Scores rows of token ids in one forward pass, with gradients if they are on."""
        options = self.config.bf16, self.config.gradient_checkpointing
        with running(self.model, *options):
            logits = self._logits(rows).float()
        chosen = logits[:, self._index]
        independent = self.model.config.problem_type in ("regression", "multi_label_classification")
        if logits.shape[-1] == 1 or independent:
            return chosen
        others = [i for i in range(logits.shape[-1]) if i != self._index]
        return chosen - logits[:, others].logsumexp(-1)

    @torch.no_grad()
    def __call__(self, prompts: list[Any], responses: Sequence[PromptLike]) -> Tensor:
        prompts = list(as_prompts(prompts)) if prompts else []
        encoded = [tuple(row) for row in map(self.encode, prompts, responses)]
        # Equal rows are scored once: their places in a batch would round them differently.
        rows = list(dict.fromkeys(encoded))
        place = {row: at for at, row in enumerate(rows)}
        result = torch.zeros(len(rows), device=self.model.device)
        size = self.config.micro_batch_size or _ROWS_AT_ONCE
        for group in hf.batches_of_rows(rows, size):
            result[group] = self.scores([list(rows[i]) for i in group])
        return result[[place[row] for row in encoded]]
