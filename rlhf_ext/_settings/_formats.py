"""The version of the settings' format, and the migration of stored settings to it."""

from collections.abc import Mapping
from typing import Any

FORMAT = 5
SENTENCE_ENDS = (".", "!", "?")

# The settings that earlier formats had, and what to do without each.
REMOVED = {
    "text_only": "take out of the rows what the model should not see, or turn strict off",
    "verbatim": "rename the columns that are no part of a prompt, and give prompts that look like "
    "messages in JSONL",
    "cut_repeated_prompts": "take the prompt out of the replies that repeat it",
    "example_per_reply": "sft splits a conversation by itself where the template needs that",
}


def removed_in_use(values: Mapping[str, Any]) -> list[str]:
    """The removed settings that `values` give another value than their last default."""
    defaults = dict.fromkeys(REMOVED, False) | {"cut_repeated_prompts": None}
    return [name for name, default in defaults.items() if values.get(name, default) != default]


def migrated(values: Mapping[str, Any], command: str) -> dict[str, Any]:
    """Maps a command's flat settings, of the version that their `format` names, to today's.

    A setting that is left out takes its default of that version, if today's is another.
    """
    format = values.get("format", FORMAT)
    former: dict[str, Any] = {}
    if format == 1:
        former["critic"] = "paper"
    if format <= 2:
        former |= {"max_prompt_tokens": 256, "stop_strings": SENTENCE_ENDS}
        former |= {"strict": False, "learn_all": True}
        if values.get("advantage", "gae") == "gae":
            former["cut_off"] = "bootstrap"
        if command == "sft":
            former["max_response_tokens"] = 256
        if command == "evaluate" and not values.get("summaries"):
            former["labeler"] = "mock"
    if format <= 4 and values.get("beta") == 0:
        former["measure_kl"] = True
    today = former | {name: value for name, value in values.items() if name not in REMOVED}
    if values.get("text_only") or values.get("verbatim"):
        today["strict"] = False  # Both let the model miss a part of a row.
    return today | {"format": FORMAT}
