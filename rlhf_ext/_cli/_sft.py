"""`rlhf-ext sft`: supervised fine-tuning on prompts and completions, or on a book."""

import contextlib
import functools
import itertools
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_ext import _data, _lm, _runs
from rlhf_ext._cli._common import run_command, say_example
from rlhf_ext._errors import UserValueError
from rlhf_ext._runs import MODEL, Ranks
from rlhf_ext._settings import (
    CommandSettings,
    ComputeSettings,
    SamplingSettings,
    add_flags,
    group,
    prompt_column_setting,
    setting,
    settings_in,
)

_CHECKPOINTS = "checkpoints"
_SHOWN_REPLIES = 3


@dataclass(frozen=True, kw_only=True)
class SftSettings(CommandSettings):
    """The data."""

    command = "sft"
    ignored = tuple(settings_in(SamplingSettings))

    data: str = setting(
        "",
        "what to learn from: conversations, prompts with completions, or a book (required)",
        may_change=True,
        holds="data",
    )
    prompt_column: str | None = prompt_column_setting()
    completion_column: str | None = setting(
        None, "the column that holds the completions, if it has an unusual name"
    )
    learn_all: bool = setting(
        False, "also learn replies with a weight of 0, and rows whose label is false"
    )
    held_out: float = setting(
        _data.HELD_OUT, "the share of the data that is kept for the validation loss", ge=0, le=0.9
    )
    block_tokens: int = setting(256, "the number of tokens in an example cut from a book", ge=2)
    training: _lm.SupervisedSettings = group()
    format: _lm.ExampleFormat = group()
    compute: ComputeSettings = group()


def _remove_checkpoints(folder: Path) -> None:
    for checkpoint in folder.glob("checkpoint-*"):
        shutil.rmtree(checkpoint, ignore_errors=True)
    with contextlib.suppress(OSError):  # The user may have put something else there.
        folder.rmdir()


def _blocks(
    book: str, model: Any, tokenizer: Any, size: int, hold_out: _data.HoldOut
) -> tuple[list[_lm.Example], set[int]]:
    """Cuts a book into examples. Also returns which of them are held out: those of its end."""
    if isinstance(hold_out, _data.SeededSplit):  # Such a stored run counted the end in blocks.
        examples = _lm.book_examples(book, model, tokenizer, size)
        kept = max(math.floor(len(examples) * (1 - hold_out.share)), 1)
    else:
        start, end = (
            _lm.book_examples(x, model, tokenizer, size) for x in hold_out.split_book(book)
        )
        examples, kept = start + end, len(start)
    return examples, set(range(kept, len(examples)))


def sft(settings: SftSettings, ranks: Ranks) -> int:
    """Fine-tunes the model and saves it. Returns the signal that stopped it, or 0."""
    name, path = str(settings.run.model), Path(settings.data)
    if not settings.data:
        raise UserValueError("--data is required: prompts with completions, or a book")
    with ranks.together():
        reader = _data.RowReader(settings.prompt_column)
        options = settings.completion_column, True, settings.learn_all
        pairs = _data.read_completions(path, reader, *options) if _data.is_table(path) else []
        _data.warn_of_unused(prompt for prompt, _ in pairs)
        book = "" if pairs else "\n".join(_data.paragraphs(_data.read_prose(path)))

    with _runs.claimed(settings, ranks, [_CHECKPOINTS]) as run:
        run.check_same("data", pairs or [book], settings.data)
        folder = run.out / _CHECKPOINTS
        if run.is_finished():
            ranks.on_main(lambda: _remove_checkpoints(folder))
            return 0
        with ranks.together():
            model, tokenizer = _lm.load_causal_lm(name, ranks.device)
            run.check_same_weights(model=model)
            hold_out = _runs.hold_out_of(run.facts, settings.held_out, settings.compute.seed)
            if pairs:
                text = settings.format.codec(model, tokenizer)
                pairs = [part for pair in pairs for part in text.split_conversation(*pair)]
                examples = _lm.completion_examples(pairs, model, tokenizer, settings.format)
                held = hold_out.rows(_data.opening_of(prompt) for prompt, _ in pairs)
            else:
                examples, held = _blocks(book, model, tokenizer, settings.block_tokens, hold_out)
                if len(held) == len(examples):
                    raise UserValueError(f"{path} holds no text to learn from")
        training = [example for row, example in enumerate(examples) if row not in held]
        validation = [examples[row] for row in sorted(held)]

        ranks.say(f"Fine-tuning {name} on {len(training)} examples.")
        ids, learned = examples[0]
        edges = itertools.pairwise([0, *itertools.chain(*learned[:_SHOWN_REPLIES])])
        parts = zip(itertools.cycle(["given", "learned"]), (ids[a:b] for a, b in edges))
        say_example(ranks, tokenizer, "The first example", *parts)
        with _runs.stop_requests(ranks) as stop:
            trainer = _lm.SupervisedTrainer(
                model, training, settings.training, settings.compute, folder, ranks, stop
            )
            # The model, and three checkpoints with Adam's two moments.
            copies = 1 + 3 * min(trainer.steps // settings.training.save_every + 1, 3)
            ranks.on_main(lambda: _lm.check_can_save(trainer.model, tokenizer, run.out, copies))
            run.write_config()
            before = trainer.loss(validation)
            trainer.train()
            if signal := stop():
                return signal
            after = trainer.loss(validation)
            chat = bool(pairs) and _lm.uses_chat(tokenizer, settings.format)
            _lm.export(trainer.model, tokenizer, run.out / MODEL, ranks, chat)
            sizes = {"examples": len(examples), "held_out": len(validation)}
            run.write_summary({**sizes, "validation_loss_before": before, "validation_loss": after})
            ranks.on_main(lambda: _remove_checkpoints(folder))
    if validation:
        ranks.say(f"Validation loss, in nats a token: {before:.3f} before, {after:.3f} after.")
    ranks.say(f"To start RL from it: rlhf-ext train --model {run.out}")
    return 0


add_arguments = functools.partial(add_flags, kind=SftSettings)
run = functools.partial(run_command, SftSettings, sft)
