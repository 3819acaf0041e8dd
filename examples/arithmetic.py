"""A checkable task: a file of sums with their answers, and the reward that checks them.

python examples/arithmetic.py sums.jsonl
rlhf-ext train --preset reasoning --prompts sums.jsonl --reward examples/arithmetic.py:correct ...
"""

import itertools
import json
import re
import sys
from pathlib import Path

SYSTEM = "You are a calculator. End your reply with the result."


def correct(prompts: list[str], responses: list[str], answer: list[int]) -> list[float]:
    """1 if a response's last number is the row's `answer`, else 0."""
    last = (re.findall(r"-?\d+(?:\.\d+)?", response)[-1:] for response in responses)
    return [float(found == [str(wanted)]) for found, wanted in zip(last, answer, strict=True)]


def main(path: Path) -> None:
    rows = (
        {"system": SYSTEM, "prompt": f"What is {a} plus {b}?", "answer": a + b}
        for a, b in itertools.product(range(1, 21), repeat=2)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
