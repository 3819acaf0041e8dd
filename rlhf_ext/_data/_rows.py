"""Turns a row of a table into a conversation: for prompts, supervised examples and labels alike."""

from collections.abc import Mapping
from typing import Any

from rlhf_ext._data._conversations import Prompt, Turn, parsed, text_or_turns, turn
from rlhf_ext._data._tables import Row, column_name

USUAL = ("prompt", "prompts")
_TEXTS = ("query", "question", "instruction", "input", "text")
CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (*USUAL, *_TEXTS, *CONVERSATIONS)
_SYSTEM = ("system", "system_prompt")
_AFTER_INSTRUCTION = ("input", "context")  # Alpaca's and Dolly's.
_OF_THE_PROMPT = (*_SYSTEM, "instruction", *_AFTER_INSTRUCTION, "history", *CONVERSATIONS)


class RowReader:
    """Reads the conversation in each row of one table.

    Args:
        column: the column that holds the prompts, if the user named one.
        verbatim: read that column alone, and a spreadsheet's cell as the text that it is.
    """

    def __init__(self, column: str | None = None, verbatim: bool = False) -> None:
        self.verbatim = verbatim
        usual = (*USUAL, *_TEXTS) if verbatim else PROMPT_COLUMNS
        self.known = usual if column is None else (column_name(column),)

    def candidates(self, row: Row) -> list[str]:
        """The columns that may hold the row's prompt. It is clear which if there is just one."""
        present = [name for name in self.known if name in row.cells]
        if present and present[0] in USUAL:
            return present[:1]
        texts = [name for name in present if name not in CONVERSATIONS]
        if "instruction" in texts:
            return [name for name in texts if name not in ("input", "text")]
        # Beside a conversation, `text` is the whole of it in some template.
        return texts if set(texts) - {"text"} else present[len(texts) :] or texts

    def column(self, row: Row) -> str:
        """The column that holds the row's prompt."""
        names = self.candidates(row) or [""] * (list(row.cells) == [""])
        if len(names) != 1:
            raise row.error(
                f"cannot tell which of the columns {', '.join(filter(None, row.cells))} holds the "
                "prompts: call it prompt, or name it with --prompt-column"
            )
        return names[0]

    def cell(self, row: Row, name: str) -> str | list[Turn]:
        """A cell as text or as a conversation. A spreadsheet's text loses the space around it."""
        cell = text_or_turns(row, name, parse=not self.verbatim)
        return cell.strip() if isinstance(cell, str) and row.is_text else cell

    def conversation(self, row: Row, name: str, cell: str | list[Turn]) -> list[Turn]:
        """The conversation that `cell`, of the column `name`, makes with the rest of its row."""
        turns = [turn("user", cell)] if isinstance(cell, str) else list(cell)
        if len(turns) == 1 and turns[0]["role"] != "user":
            turns = [turn("user", turns[0]["content"])]
        if self.verbatim:
            return turns
        if name == "instruction" and isinstance(cell, str):
            more = (self._text(row, other) for other in _AFTER_INSTRUCTION)
            turns = [turn("user", "\n\n".join(filter(str.strip, (cell, *more))))]
        system = next(filter(str.strip, (self._text(row, n) for n in _SYSTEM if n != name)), "")
        if system and turns[0]["role"] != "system":
            turns.insert(0, turn("system", system))
        return turns

    def unread(self, row: Row, name: str, turns: list[Turn]) -> list[str]:
        """The row's columns beside `name` that seem part of the prompt, and are not in `turns`."""
        others = () if self.verbatim else _OF_THE_PROMPT
        return [other for other in others if other != name and not _is_within(row, other, turns)]

    def prompt(self, row: Row, name: str, cell: str | list[Turn]) -> Prompt:
        """The row's conversation without the reply that may end it, and with its other cells."""
        turns = self.conversation(row, name, cell)
        unread = self.unread(row, name, turns)
        if turns[-1]["role"] == "assistant" and name in USUAL:
            raise row.error(f"{name} ends with the assistant's turn, so there is nothing to answer")
        while turns[1:] and turns[-1]["role"] == "assistant":
            turns.pop()
        given = turns[-1]["content"] if isinstance(cell, str) else turns
        return Prompt.of(turns, given, _other_cells(row, name)).at(row.place, unread)

    def _text(self, row: Row, name: str) -> str:
        """A cell's text. It is blank if the cell is missing, or holds anything else."""
        cell = row.cells.get(name)
        cell = str(cell) if type(cell) is int else cell
        text = row.checked_text(name, cell) if isinstance(cell, str) else ""
        return text.strip() if row.is_text else text


def _is_within(row: Row, name: str, turns: list[Turn]) -> bool:
    """Whether all that the cell says, a last reply aside, is somewhere in `turns`."""
    cell = row.cells.get(name)
    if cell in (None, "", [], "[]") or cell != cell:  # pandas writes a missing cell as NaN.
        return True
    try:
        found = text_or_turns(row, name)
    except ValueError:
        found = str(cell)
    parts = [found] if isinstance(found, str) else [t["content"] for t in found[:-1] or found]
    return all(any(part.strip() in one["content"] for one in turns) for part in parts)


def _other_cells(row: Row, name: str) -> Mapping[str, Any]:
    def restored(cell: Any) -> Any:
        # Only pandas' way to write a dict: JSON in a cell may be the very answer that is wanted.
        is_dict = row.is_text and cell.startswith("{'")
        return (parsed(cell) or cell) if is_dict else cell

    return {
        row.names[key]: restored(cell) for key, cell in row.cells.items() if key not in (name, "")
    }
