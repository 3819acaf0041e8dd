"""A checkable task: files of sums with their answers, and rewards for the format and the answer.

python examples/arithmetic.py sums.jsonl    # also writes sums-test.jsonl
rlhf-ext train --preset reasoning --prompts sums.jsonl --reward examples/arithmetic.py:correct ...
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path

# A small model never tries the format unless it has seen it.
OPENING = [
    {"role": "system", "content": "You are a calculator. Put the result in <answer> tags."},
    {"role": "user", "content": "What is 30 plus 40?"},
    {"role": "assistant", "content": "<answer>70</answer>"},
]
HELD_OUT = 100


def correct(prompts: list[str], responses: list[str], answer: list[int]) -> list[float]:
    """1 if a response's last number is the row's `answer`, else 0."""
    last = (re.findall(r"-?\d+(?:\.\d+)?", response)[-1:] for response in responses)
    return [float(found == [str(wanted)]) for found, wanted in zip(last, answer, strict=True)]


def tagged(responses: list[str]) -> list[float]:
    """1 if a response ends with a number in the tags, else 0."""
    return [float(bool(re.search(r"<answer>\d+</answer>\s*$", text))) for text in responses]


def main(path: Path) -> None:
    pairs = list(itertools.combinations_with_replacement(range(1, 31), 2))
    random.Random(0).shuffle(pairs)
    lines = [
        json.dumps({"prompt": [*OPENING, {"role": "user", "content": text}], "answer": a + b})
        + "\n"
        for a, b in pairs
        for text in [f"What is {a} plus {b}?"]
    ]
    path.write_text("".join(lines[HELD_OUT:]))
    path.with_stem(f"{path.stem}-test").write_text("".join(lines[:HELD_OUT]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
