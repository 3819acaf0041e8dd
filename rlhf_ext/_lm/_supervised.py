"""Supervised fine-tuning, on the Trainer of transformers."""

import dataclasses
import json
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rlhf_ext._data import place_of, writing
from rlhf_ext._errors import NotFiniteError, UserValueError
from rlhf_ext._lm._adapters import with_adapter
from rlhf_ext._lm._episodes import padded
from rlhf_ext._lm._running import recomputing, without_cudnn_attention
from rlhf_ext._lm._saving import savable
from rlhf_ext._lm._text import TextCodec, context_of
from rlhf_ext._runs import Ranks, Stop, check_seal, seal
from rlhf_ext._settings import (
    MOST_ROWS,
    ComputeSettings,
    PromptFormat,
    Settings,
    lora_rank_setting,
    setting,
)

_IGNORED = -100
Example = tuple[list[int], int]  # The tokens, and how many of the first are given, not learned.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedSettings(Settings):
    """Supervised training."""

    batch_size: int = setting(
        8, "the number of examples in a step, over all processes", low=1, high=MOST_ROWS
    )
    epochs: int = setting(1, "the number of passes over the data", low=1)
    learning_rate: float = setting(
        1e-4, "the first step's learning rate. It decays to 0 along a cosine", above_zero=True
    )
    lora_rank: int | None = lora_rank_setting()
    save_every: int = setting(
        500, "the number of steps between checkpoints", low=1, may_change=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleFormat(PromptFormat):
    """The model's input."""

    max_response_tokens: int | None = setting(  # type: ignore[assignment]
        None,
        "cut a longer completion to its first tokens: this many, and at most half the model's "
        "context (default: cut none, and refuse an example that does not fit)",
        low=1,
    )


def completion_examples(
    pairs: Sequence[tuple[str, str]], model: Any, tokenizer: Any, settings: ExampleFormat
) -> list[Example]:
    """Tokenises each prompt and its completion into a training example.

    The prompt is cut and framed as it will be for the policy. A whole completion ends as the chat
    template ends a reply, or in EOS.
    """
    context, limit = context_of(model) or 2**31, settings.max_response_tokens
    longest = min(limit, context // 2) if limit else 2**31
    room = longest if limit and settings.max_prompt_tokens else 1
    text = TextCodec(
        model, tokenizer, dataclasses.replace(settings, max_response_tokens=room), False
    )
    text.check([prompt for prompt, _ in pairs])
    whole = [text.encode_with(*pair) for pair in pairs]
    examples = [(ids[: given + longest], given) for ids, given in whole]
    for index, (ids, _) in enumerate(examples):
        if len(ids) > context:
            raise UserValueError(
                f"{place_of(pairs[index][0], index)}: the example has {len(ids)} tokens, and the "
                f"model has {context} positions. Shorten it, or set max_prompt_tokens and "
                "max_response_tokens to have it cut"
            )
    long = sum(len(ids) > given + longest for ids, given in whole)
    if text.ending:  # So that `generate` stops where the model is taught to.
        others = sorted(text.eos - {text.ending.token})
        declared = model.generation_config.eos_token_id
        if text.ending.token not in (declared if isinstance(declared, list) else [declared]):
            model.generation_config.eos_token_id = [text.ending.token, *others]
    if long:
        warnings.warn(
            f"{long} of {len(pairs)} completions are cut to {longest} tokens.", stacklevel=1
        )
    return examples


def _collate(examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    tokens, mask = padded([ids for ids, _ in examples], torch.device("cpu"), "right")
    given = torch.arange(tokens.shape[1]) < torch.tensor([[count] for _, count in examples])
    labels = tokens.masked_fill(given | ~mask, _IGNORED)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def book_examples(book: str, model: Any, tokenizer: Any, block_tokens: int) -> list[Example]:
    """Cuts a book into examples of consecutive tokens. Gives none if it has under two tokens."""
    size = min(block_tokens, context_of(model) or 2**31)
    ids = tokenizer(book, add_special_tokens=False, verbose=False)["input_ids"]
    # A block starts with BOS if a prompt does.
    bos = [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]
    size -= len(bos)
    return [(bos + ids[start : start + size], 1) for start in range(0, len(ids) - 1, size)]


class SupervisedTrainer:
    """Trains `model` in place on `examples`, with checkpoints in `folder`."""

    def __init__(
        self,
        model: Any,
        examples: list[Example],
        settings: SupervisedSettings,
        compute: ComputeSettings,
        folder: Path,
        ranks: Ranks,
        stop: Stop,
    ) -> None:
        # Transformers guesses this from the class's name, and warns where it cannot: GPT-2.
        model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
        if settings.lora_rank:
            model = with_adapter(model, settings.lora_rank, compute.seed)
        self.model, self.settings, self.compute = model, settings, compute
        self.folder, self.ranks = folder, ranks
        self.steps = settings.epochs * math.ceil(len(examples) / settings.batch_size)
        self._inner = self._trainer(examples, stop)

    def train(self) -> None:
        """Trains until the end or a signal, resuming from the last checkpoint if there is one."""
        self.model.config.use_cache = False
        with (
            without_cudnn_attention(),
            writing(self.folder),
            savable(self.model),
            recomputing(self.model, self.compute.gradient_checkpointing),
        ):
            self._inner.train(resume_from_checkpoint=self.ranks.on_main(self._last_checkpoint))
        self.model.config.use_cache = True

    @torch.no_grad()
    @without_cudnn_attention()
    def loss(self, examples: list[Example]) -> float | None:
        """The mean loss per token of `examples`, or None if there are none.

        The Trainer's own mean is over batches, and so would change with their size.
        """
        model = self.model
        own, size, total = self.ranks.share(examples), self._pass_size()[0], 0.0
        for start in range(0, len(own), size):
            batch = {k: v.to(model.device) for k, v in _collate(own[start : start + size]).items()}
            total += model.eval()(**batch).loss.item() * int((batch["labels"] != _IGNORED).sum())
        tokens = sum(len(ids) - given for ids, given in examples)
        loss = self.ranks.sums(loss=total)["loss"] / tokens if tokens else None
        if loss is not None and not math.isfinite(loss):
            raise NotFiniteError("the validation loss is not finite")
        return loss

    def _pass_size(self) -> tuple[int, int]:
        """Examples in one pass on one rank, and the passes in a step."""
        settings, count = self.settings, self.ranks.count
        if settings.batch_size % count:
            raise UserValueError(
                f"batch_size must divide among the {count} processes, got {settings.batch_size}"
            )
        own = settings.batch_size // count
        size = max(
            n for n in range(1, min(own, self.compute.micro_batch_size or own) + 1) if own % n == 0
        )
        return size, own // size

    def _trainer(self, examples: list[Example], stop: Stop) -> Any:
        from transformers import Trainer, TrainerCallback, TrainingArguments

        model, ranks, folder = self.model, self.ranks, self.folder

        class Watch(TrainerCallback):  # type: ignore[misc]
            """Refuses a gradient that is not finite, stops on a signal, and seals a save."""

            def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
                gradients = [w.grad for w in model.parameters() if w.grad is not None]
                if not torch.nn.utils.get_total_norm(gradients).isfinite():
                    raise NotFiniteError("the gradient is not finite")

            def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
                if stop():
                    control.should_save = control.should_training_stop = True

            def on_save(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
                ranks.wait()  # Here, not in the next step's all-reduce, which would time out.
                ranks.on_main(lambda: seal(folder / f"checkpoint-{state.global_step}"))

        settings, (size, passes) = self.settings, self._pass_size()
        options = {
            "output_dir": str(self.folder),
            "use_cpu": self.ranks.device.type == "cpu",
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": passes,
            "num_train_epochs": settings.epochs,
            "learning_rate": settings.learning_rate,
            "lr_scheduler_type": "cosine",
            "bf16": self.compute.bf16,
            "seed": self.compute.seed % 2**32,
            "save_steps": settings.save_every,
            "save_total_limit": 2,
            "report_to": "none",
            "remove_unused_columns": False,
            "dataloader_pin_memory": False,
        }
        try:
            arguments = TrainingArguments(**options)
        except ValueError as error:  # As for bf16 on a card that has none.
            raise UserValueError(str(error)) from error
        if self.ranks.count == 1 and arguments.n_gpu > 1:
            arguments._n_gpu = 1  # Or it would use every GPU, with a batch on each.
        return Trainer(model, arguments, _collate, examples, callbacks=[Watch()])

    def _last_checkpoint(self) -> str | None:
        """Finds the newest whole checkpoint, by its state file, which the Trainer writes last."""
        whole = {}
        for state in self.folder.glob("checkpoint-*/trainer_state.json"):
            try:
                whole[json.loads(state.read_text("utf-8"))["global_step"]] = str(state.parent)
            except (ValueError, KeyError):
                check_seal(state.parent)  # With no seal, a kill left it unfinished.
        if not whole:
            return None
        check_seal(Path(whole[max(whole)]))
        return whole[max(whole)]
