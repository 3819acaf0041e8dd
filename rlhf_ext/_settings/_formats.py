"""The versions of the settings' format, and the defaults that each had."""

from collections.abc import Mapping
from typing import Any

FORMAT = 4
SENTENCE_ENDS = (".", "!", "?")


def former_defaults(format: int, values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of that format which are not today's, for a run with these `values`."""
    defaults: dict[str, Any] = {}
    if format < 4:
        defaults |= {"text_only": True, "cut_repeated_prompts": True}
        defaults |= {"learn_all": True}
    if format < 3:
        defaults |= {"max_prompt_tokens": 256, "strict": False}
        defaults |= {"cut_off": "bootstrap"} if values.get("advantage", "gae") == "gae" else {}
    if format < 2:
        defaults |= {"critic": "paper", "verbatim": True}
    return defaults
