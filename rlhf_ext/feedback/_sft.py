"""`rlhf-ext sft`: supervised fine-tuning, on the Trainer of transformers."""

import dataclasses
import json
import math
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rlhf_ext.feedback._completions import read_completions
from rlhf_ext.feedback._labels import held_out_rows
from rlhf_ext.feedback._settings import Supervised
from rlhf_ext.train import _models, _prose, _tables
from rlhf_ext.train._episodes import padded
from rlhf_ext.train._folder import MODEL, SUMMARY
from rlhf_ext.train._job import Job
from rlhf_ext.train._prompts import read_prose
from rlhf_ext.train._running import recomputing, without_cudnn_attention
from rlhf_ext.train._signals import Stop, stop_requests
from rlhf_ext.train._text import Text, context_of

_CHECKPOINTS = "checkpoints"
_IGNORED = -100
Example = tuple[list[int], int]  # The tokens, and how many of the first are given, not learned.


def examples_of(
    pairs: Sequence[tuple[str, str]], model: Any, tokenizer: Any, settings: Supervised
) -> list[Example]:
    """A prompt is cut and framed as it will be for the policy. A whole completion ends in EOS."""
    longest = min(settings.max_response_tokens, (context_of(model) or 2**31) // 2)
    text = Text(model, tokenizer, dataclasses.replace(settings, max_response_tokens=longest))
    text.check([prompt for prompt, _ in pairs])
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    examples, long = [], 0
    for prompt, completion in pairs:
        if (
            not text.chat
            and (prompt + settings.prompt_suffix)[-1].strip()
            and completion[0].strip()
        ):
            completion = " " + completion
        given = text.encode(prompt)[0]
        ids = tokenizer(completion, add_special_tokens=False, verbose=False)["input_ids"] + end
        long += len(ids) > longest
        examples.append((given + ids[:longest], len(given)))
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


class SupervisedRun(Job[Supervised]):
    files = (_CHECKPOINTS,)

    def work(self) -> int:
        settings, ranks = self.settings, self.ranks
        if not settings.data:
            raise ValueError("--data is required: prompts with completions, or a book")
        path = Path(settings.data)
        with ranks.together():
            pairs = (
                read_completions(path, settings.prompt_column, settings.completion_column)
                if _tables.is_table(path)
                else []
            )
            book = "" if pairs else "\n".join(_prose.paragraphs(read_prose(path)))
        self.claim()
        self.check_same("data", pairs or [book])
        if self.is_finished():
            return 0

        with ranks.together():
            model, tokenizer = self.load_model()
            # Transformers guesses this from the class's name, and warns where it cannot: GPT-2.
            model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
            if pairs:
                examples = examples_of(pairs, model, tokenizer, settings)
                held = held_out_rows(
                    (prompt for prompt, _ in pairs), settings.held_out, settings.seed
                )
            else:
                examples = self._blocks(book, model, tokenizer)
                # The book's end: blocks between the others would share their scenes.
                kept = max(math.floor(len(examples) * (1 - settings.held_out)), 1)
                held = set(range(kept, len(examples)))
        training = [example for row, example in enumerate(examples) if row not in held]
        validation = [examples[row] for row in sorted(held)]

        self.say(f"Fine-tuning {self.model_name} on {len(training)} examples.")
        with stop_requests(ranks) as stop, without_cudnn_attention():
            trainer = self._trainer(model, training, stop)
            self.write_config()
            before = self._loss(model, validation)
            model.config.use_cache = False
            with recomputing(model, settings.gradient_checkpointing):
                trainer.train(resume_from_checkpoint=ranks.on_main(self._last_checkpoint))
            if signal := stop():
                return signal
            losses = {
                "validation_loss_before": before,
                "validation_loss": self._loss(model, validation),
            }
            model.config.use_cache = True
            ranks.on_main(lambda: _models.export(model, tokenizer, self.out / MODEL))
            summary = {"examples": len(examples), "held_out": len(validation), **losses}
            self.write(SUMMARY, json.dumps(summary, indent=2) + "\n")
            ranks.on_main(lambda: shutil.rmtree(self.out / _CHECKPOINTS, ignore_errors=True))
        if validation:
            self.say(
                "Validation loss, in nats a token: {:.3f} before, {:.3f} after.".format(
                    *losses.values()
                )
            )
        self.say(f"To start RL from it: rlhf-ext train --model {self.out}")
        return 0

    def _blocks(self, book: str, model: Any, tokenizer: Any) -> list[Example]:
        size = min(self.settings.block_tokens, context_of(model) or 2**31)
        ids = tokenizer(book, add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) < 2:
            raise ValueError(f"{self.settings.data} holds no text to learn from")
        # A block starts as a prompt will.
        bos = [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]
        size -= len(bos)
        return [(bos + ids[start : start + size], 1) for start in range(0, len(ids) - 1, size)]

    def _pass_size(self) -> tuple[int, int]:
        """Examples in one pass on one rank, and the passes in a step."""
        settings, count = self.settings, self.ranks.count
        if settings.batch_size % count:
            raise ValueError(
                f"batch_size must divide among the {count} processes, got {settings.batch_size}"
            )
        own = settings.batch_size // count
        size = max(
            n for n in range(1, min(own, settings.micro_batch_size or own) + 1) if own % n == 0
        )
        return size, own // size

    @torch.no_grad()
    def _loss(self, model: Any, examples: list[Example]) -> float | None:
        """By token. The Trainer's is by batch, and so would change with their size."""
        own, size, total = self.ranks.share(examples), self._pass_size()[0], 0.0
        for start in range(0, len(own), size):
            batch = {k: v.to(model.device) for k, v in _collate(own[start : start + size]).items()}
            total += model.eval()(**batch).loss.item() * int((batch["labels"] != _IGNORED).sum())
        tokens = sum(len(ids) - given for ids, given in examples)
        loss = self.ranks.sums(loss=total)["loss"] / tokens if tokens else None
        if loss is not None and not math.isfinite(loss):
            raise FloatingPointError("the validation loss is not finite")
        return loss

    def _trainer(self, model: Any, examples: list[Example], stop: Stop) -> Any:
        from transformers import Trainer, TrainerCallback, TrainingArguments

        ranks = self.ranks

        class Watch(TrainerCallback):  # type: ignore[misc]
            def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
                gradients = [w.grad for w in model.parameters() if w.grad is not None]
                if not torch.nn.utils.get_total_norm(gradients).isfinite():
                    raise FloatingPointError("the gradient is not finite")

            def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
                if stop():
                    control.should_save = control.should_training_stop = True

            def on_save(self, *_: Any, **__: Any) -> None:
                ranks.wait()  # Here, not in the next step's all-reduce, which would time out.

        settings, (size, passes) = self.settings, self._pass_size()
        arguments = TrainingArguments(
            output_dir=str(self.out / _CHECKPOINTS),
            use_cpu=self.ranks.device.type == "cpu",
            per_device_train_batch_size=size,
            gradient_accumulation_steps=passes,
            num_train_epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            lr_scheduler_type="cosine",
            bf16=settings.bf16,
            seed=settings.seed % 2**32,
            save_steps=settings.save_every,
            save_total_limit=2,
            report_to="none",
            remove_unused_columns=False,
            dataloader_pin_memory=False,
        )
        if self.ranks.count == 1 and arguments.n_gpu > 1:
            arguments._n_gpu = 1  # Or it would use every GPU, with a batch on each.
        return Trainer(model, arguments, _collate, examples, callbacks=[Watch()])

    def _last_checkpoint(self) -> str | None:
        """The Trainer writes its state last, so a checkpoint with a whole one is whole."""
        whole = {}
        for state in (self.out / _CHECKPOINTS).glob("checkpoint-*/trainer_state.json"):
            try:
                whole[json.loads(state.read_text("utf-8"))["global_step"]] = str(state.parent)
            except ValueError:
                continue
        return whole[max(whole)] if whole else None
