"""Reads prompts with their completions from a table."""

from pathlib import Path

from rlhf_ext._data._prompts import rows_with_prompts, text_of
from rlhf_ext._data._tables import column_name
from rlhf_ext._errors import UserValueError

_USUAL = ("completion", "response", "summary", "highlights", "reference", "output", "answer")


def read_completions(
    path: Path, prompt_column: str | None, column: str | None, required: bool = True
) -> list[tuple[str, str]]:
    """Reads (prompt, completion) pairs from a table.

    The list is empty if the file has no completion column, and none is `required` or named.
    """
    if not (rows := rows_with_prompts(path, prompt_column)):
        raise UserValueError(f"{path} holds no prompts")
    first = rows[0][1]
    present = [n for n in ((column_name(column),) if column else _USUAL) if n in first.cells]
    if not present and not required and not column:
        return []
    if not present or (len(present) > 1 and present[0] != _USUAL[0]):
        raise first.error(
            f"expected a column {column or _USUAL[0]}, got {', '.join(first.cells)}: "
            "name it with --completion-column"
        )
    pairs = []
    for prompt, row in rows:
        if not (completion := text_of(row, present[0])).strip():
            raise row.error(f"{present[0]} is missing")
        pairs.append((prompt, completion.strip() if row.is_text else completion))
    return pairs
