"""Supervised fine-tuning, on the Trainer of transformers."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rlhf_ext import hf
from rlhf_ext._data import writing
from rlhf_ext._errors import NotFiniteError, UserValueError
from rlhf_ext._lm.models._adapters import with_adapter
from rlhf_ext._lm.models._episodes import padded
from rlhf_ext._lm.models._running import recomputing
from rlhf_ext._lm.models._saving import savable
from rlhf_ext._lm.supervised._examples import Example
from rlhf_ext._runs import Ranks, Stop, check_seal, seal
from rlhf_ext._settings import (
    MOST_ROWS,
    ComputeSettings,
    Settings,
    lora_rank_setting,
    setting,
)

_IGNORED = -100


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedSettings(Settings):
    """Supervised training."""

    batch_size: int = setting(
        8, "the number of examples in a step, over all processes", ge=1, le=MOST_ROWS
    )
    epochs: int = setting(1, "the number of passes over the data", ge=1)
    learning_rate: float = setting(
        1e-4, "the first step's learning rate. It decays to 0 along a cosine", gt=0
    )
    lora_rank: int | None = lora_rank_setting()
    save_every: int = setting(500, "the number of steps between checkpoints", ge=1, may_change=True)


def _collate(examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    tokens, mask = padded([ids for ids, _ in examples], torch.device("cpu"), "right")
    labels = torch.full_like(tokens, _IGNORED)
    for row, example in enumerate(examples):
        for start, end in example.learned:
            labels[row, start:end] = tokens[row, start:end]
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def _summed_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    learned = batch["labels"] != _IGNORED
    return -hf.logprobs(model, batch["input_ids"], batch["attention_mask"], learned).sum()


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
            hf.without_cudnn_attention(),
            writing(self.folder),
            savable(self.model),
            recomputing(self.model, self.compute.gradient_checkpointing),
        ):
            self._inner.train(resume_from_checkpoint=self.ranks.on_main(self._last_checkpoint))
        self.model.config.use_cache = True

    @torch.no_grad()
    @hf.without_cudnn_attention()
    def loss(self, examples: list[Example]) -> float | None:
        """The mean loss per token of `examples`, or None if there are none.

        The Trainer's own mean is over batches, and so would change with their size.
        """
        model = self.model
        own, size, total = self.ranks.share(examples), self._pass_size()[0], 0.0
        for start in range(0, len(own), size):
            total += _summed_loss(model.eval(), _collate(own[start : start + size])).item()
        tokens = sum(end - start for one in examples for start, end in one.learned)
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

        class WithOurLoss(Trainer):  # type: ignore[misc]
            def compute_loss(self, model: Any, batch: Any, num_items_in_batch: Any) -> Any:
                # DDP takes the mean over the ranks, and the count is already over all.
                return _summed_loss(model, batch) * ranks.count / num_items_in_batch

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
        # Only the model's own loss has the term that balances a mixture's experts.
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            return Trainer(model, arguments, _collate, examples, callbacks=[Watch()])
        trainer = WithOurLoss(model, arguments, _collate, examples, callbacks=[Watch()])
        trainer.model_accepts_loss_kwargs = True  # So that it counts the step's tokens.
        return trainer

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
