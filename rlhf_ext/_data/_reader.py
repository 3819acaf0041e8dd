"""Turns a row of a table into a conversation: for prompts, supervised examples and labels alike."""

import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from rlhf_ext._data._conversations import Turn, as_tool, structured, text_or_turns, turn
from rlhf_ext._data._record import Prompt, PromptLike
from rlhf_ext._data._rows import Row, column_name, is_blank, parsed

USUAL = ("prompt", "prompts")
_TEXTS = ("query", "question", "instruction", "input", "text", "turns")
CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (*USUAL, *_TEXTS, *CONVERSATIONS)
_SYSTEM = ("system", "system_prompt")
_AFTER_INSTRUCTION = ("input", "context")  # Alpaca's and Dolly's.
_OPTIONS = {"chat_template_kwargs": dict, "tools": list, "functions": list, "documents": list}
_OF_THE_PROMPT: tuple[str, ...] = (
    *USUAL,
    *_SYSTEM,
    "instruction",
    *_AFTER_INSTRUCTION,
    "history",
    *CONVERSATIONS,
)
_OF_THE_PROMPT += ("chat_template_kwargs", "tools", "functions")
_OF_THE_PROMPT += ("image", "images", "video", "videos", "audio", "audios")


class RowReader:
    """Reads the conversation in each row of one table.

    Args:
        column: the column that holds the prompts, if the user named one.
    """

    def __init__(self, column: str | None = None) -> None:
        self.known = PROMPT_COLUMNS if column is None else (column_name(column),)

    def candidates(self, row: Row) -> list[str]:
        """The columns that may hold the row's prompt. It is clear which if there is just one."""
        present = [name for name in self.known if name in row.cells]
        if present and present[0] in USUAL:
            return present[:1]
        if "turns" in present and (present[1:] or "[" not in str(row.cells["turns"])[:1]):
            present.remove("turns")  # It may be their number.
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
        if name == "turns":  # As in MT-Bench, the user's texts, of which the first is the prompt.
            turns = row.cells.get(name)
            turns = parsed(turns) if isinstance(turns, str) else turns
            if isinstance(turns, list) and turns and isinstance(turns[0], str):
                return row.checked_text(name, turns[0])
        cell = text_or_turns(row, name)
        return cell.strip() if isinstance(cell, str) and row.source == "text" else cell

    def prompt(
        self,
        row: Row,
        name: str,
        cell: str | list[Turn],
        used: Collection[str] = (),
        whole: bool = False,
    ) -> Prompt:
        """The conversation that `cell`, of the column `name`, makes with the rest of its row.

        The caller reads the columns `used`. Unless `whole`, a reply at the end is left out.
        """
        turns = [turn("user", cell)] if isinstance(cell, str) else list(cell)
        if len(turns) == 1:
            turns[0] = turns[0] | {"role": "user"}
        others = {key: x for key, x in row.cells.items() if key not in (name, "")}
        left = [key for key, x in others.items() if key not in used and not is_blank(x)]
        options: dict[str, Any] = {}
        turns = _with_the_row(row, name, turns, isinstance(cell, str))
        for key in (key for key in _OPTIONS if key in left and _is_option(others[key])):
            found = structured(row, key, row.unpadded(key), _OPTIONS[key])
            if key == "functions":  # OpenAI's former name, for tools with no wrapping.
                tools = options.get("tools", [])
                found = {"tools": tools + [x for x in map(as_tool, found) if x not in tools]}
            options |= found if isinstance(found, dict) else {key: found}
            left.remove(key)
        parts = [key for key in left if key in _OF_THE_PROMPT]
        unread = [key for key in parts if not _is_within(row, key, turns)]
        if turns[-1]["role"] == "assistant" and name in USUAL and not whole:
            raise row.error(f"{name} ends with the assistant's turn, so there is nothing to answer")
        while turns[1:] and turns[-1]["role"] == "assistant" and not whole:
            turns.pop()
        return Prompt(
            turns,
            given=turns[-1]["content"] if isinstance(cell, str) else turns,
            as_messages=not isinstance(cell, str) or len(turns) > 1,
            options=options,
            columns={row.names[key]: _restored(row, x) for key, x in others.items()},
            place=row.place,
            unread=unread,
            unused=[row.names[key] for key in left if key not in parts],
        )


def warn_of_unused(prompts: Iterable[PromptLike], used: Collection[str] = ()) -> None:
    """Names the columns that neither the model reads nor are `used`."""
    names = dict.fromkeys(n for p in prompts if isinstance(p, Prompt) for n in p.unused)
    if unused := [name for name in names if column_name(name) not in map(column_name, used)]:
        warnings.warn(f"These columns are not used: {', '.join(unused)}.", stacklevel=2)


def _is_option(cell: Any) -> bool:
    """Whether the cell is for the chat template. A list of plain texts is not."""
    return bool(re.match(r"""[\s\['"]*(\{|<function|<bound)""", str(cell)[:99]))


def _with_the_row(row: Row, name: str, turns: list[Turn], is_text: bool) -> list[Turn]:
    def text(column: str) -> str:
        cell = row.cells.get(column)
        found = row.checked_text(column, str(cell)) if type(cell) in (int, str) else ""
        return found.strip() if row.source == "text" else found

    if name == "instruction" and is_text:
        parts = turns[0]["content"], *map(text, _AFTER_INSTRUCTION)
        turns = [turn("user", "\n\n".join(filter(str.strip, parts)))]
    system = next(filter(str.strip, (text(n) for n in _SYSTEM if n != name)), "")
    return [turn("system", system), *turns] if system and turns[0]["role"] != "system" else turns


def _is_within(row: Row, name: str, turns: list[Turn]) -> bool:
    """Whether all that the cell says, a last reply aside, is somewhere in `turns`."""
    try:
        found = text_or_turns(row, name)
    except ValueError:
        found = str(row.cells[name])
    parts = [found] if isinstance(found, str) else [t["content"] for t in found[:-1] or found]
    return all(any(part.strip() in one["content"] for one in turns) for part in parts)


def _restored(row: Row, cell: Any) -> Any:
    # Only pandas' way to write a dict: JSON in a cell may be the very answer that is wanted.
    return (parsed(cell) or cell) if row.source == "text" and cell.startswith("{'") else cell
