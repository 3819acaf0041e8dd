"""A tool: SmolLM2 learns to call `multiply` for products that it cannot work out, and to answer.

python examples/calculator.py products    # writes train.jsonl, test.jsonl and model/ there
rlhf-ext train --model products/model --prompts products/train.jsonl \\
    --tool examples/calculator.py:multiply --reward examples/calculator.py:correct ...
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, HELD_OUT = 2000, 200
# This model's own template has no tools. These two say how calls are written, and how found.
CHAT_TEMPLATE = """\
{% for tool in tools or [] %}
<|im_start|>system
You may call {{ tool.function.name }}. {{ tool.function.description }}<|im_end|>
{% endfor %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}
CALL {{ call.function.name }} {{ call.function.arguments | tojson }}
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"CALL (?P<name>\w+) ",
            "close": "<|im_end|>",
            "repeats": True,
            "content": "json",
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: the first number.
        b: the second number.
    """
    return int(a) * int(b)


def correct(completions: list[list[dict[str, Any]]], answer: list[int]) -> list[bool]:
    """Whether an episode's last reply is the right number, and nothing else."""
    last = (messages[-1]["content"].strip() for messages in completions)
    return [text == str(wanted) for text, wanted in zip(last, answer, strict=True)]


def row_of(a: int, b: int) -> dict[str, Any]:
    """A question, after a solved one: a small model never tries a call that it has not seen."""
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 12, "b": 7}}}
    turns = [
        {"role": "user", "content": "What is 12 times 7?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "84"},
        {"role": "assistant", "content": "84"},
        {"role": "user", "content": f"What is {a} times {b}?"},
    ]
    return {"prompt": turns, "answer": a * b}


def main(folder: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    formats = {"chat_template": CHAT_TEMPLATE, "response_template": RESPONSE_TEMPLATE}
    AutoTokenizer.from_pretrained(MODEL, **formats).save_pretrained(folder / "model")
    AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(folder / "model")
    numbers = range(101, 1000)
    pairs = random.Random(0).sample([(a, b) for a in numbers for b in numbers], ROWS + HELD_OUT)
    lines = [json.dumps(row_of(a, b)) + "\n" for a, b in pairs]
    (folder / "train.jsonl").write_text("".join(lines[HELD_OUT:]))
    (folder / "test.jsonl").write_text("".join(lines[:HELD_OUT]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
