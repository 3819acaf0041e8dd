"""Where prompts come from, and the order they are used in."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlhf_ext.train._config import PPOConfig

OPENINGS = Path(__file__).with_name("openings.txt")

_STRUCTURED = (".json", ".jsonl", ".csv", ".tsv")
_MOST_HELD_OUT = 64


def read_prompts(path: Path) -> list[str]:
    """One prompt a line, in UTF-8. Blank lines and the space around a prompt are dropped."""
    if path.suffix.lower() in _STRUCTURED:
        raise ValueError(f"{path} must be plain text with one prompt a line, not {path.suffix}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text (line {line}): save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 or binary data does: save it as UTF-8")
    prompts = [line.strip() for line in text.split("\n") if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def hold_out(prompts: Sequence[str], seed: int) -> tuple[list[str], list[str]]:
    """(to train on, to evaluate on). A fifth of the distinct prompts, at most 64, are held out."""
    distinct = list(dict.fromkeys(prompts))
    held_out = random.Random(seed).sample(distinct, min(len(distinct) // 5, _MOST_HELD_OUT))
    excluded = set(held_out)
    return [prompt for prompt in prompts if prompt not in excluded], held_out


def batches(prompts: Sequence[str], config: PPOConfig, first_step: int) -> Iterator[list[str]]:
    """A batch for each step from `first_step` on, going through all prompts before any repeats."""
    shuffler = random.Random(config.seed)
    passes = (shuffler.sample(range(len(prompts)), len(prompts)) for _ in itertools.count())
    order = itertools.islice(
        itertools.chain.from_iterable(passes), first_step * config.batch_size, None
    )
    for _ in range(first_step, config.steps):
        yield [prompts[i] for i in itertools.islice(order, config.batch_size)]
