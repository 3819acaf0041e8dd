"""Reads the fields by which data says that a reply, or a row, is not to be learned."""

import re
from typing import Any

from rlhf_ext._data._rows import Row, column_name, is_blank

# Each tool has its own name for a turn's weight. In all of these, 0 or false means "do not learn".
_WEIGHTS: tuple[str, ...] = (
    "weight",
    "loss_weight",
    "loss_scale",
    "loss",
    "loss_mask",
    "step_loss_mask",
)
_WEIGHTS += ("train", "training", "trainable", "learn")
_MASKED = "masked"  # The opposite of a weight.
# Tools disagree on which value of `mask` hides a turn. The others pick parts of a turn.
_UNCLEAR = ("mask", "train_detail", "training_detail")
LOSS_FIELDS = (*_WEIGHTS, _MASKED, *_UNCLEAR)
_ROW_WEIGHT = re.compile(r"((loss|sample)[-_ ]?)?weight")


def _flag(value: Any) -> bool | None:
    """Reads 0, 1, true or false, also as a spreadsheet writes them. None for anything else."""
    text = str(value).strip().casefold()
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return {"false": False, "true": True}.get(text)


def is_learned(row: Row, reply: dict[str, Any]) -> bool:
    """Whether a reply is to be learned. It is not if any of its fields says so."""
    for key in _UNCLEAR:
        if key in reply:
            raise row.error(
                f"a turn's {key} does not say clearly whether the turn is learned: replace it "
                "with a weight of 1 to learn the turn, or of 0 not to. --learn-all ignores it"
            )
    wanted = []
    for key in (key for key in (*_WEIGHTS, _MASKED) if key in reply):
        if (flag := _flag(reply[key])) is None:
            raise row.error(f"a turn's {key} must be 0 or 1, got {reply[key]!r:.40}")
        wanted.append(not flag if key == _MASKED else flag)
    return all(wanted)


def is_row_weight(column: str) -> bool:
    """Whether a column of that name may give its whole row a weight."""
    return bool(_ROW_WEIGHT.fullmatch(column_name(column)))


def row_weights(row: Row) -> dict[str, bool]:
    """The columns that give the whole row a weight of 0 or 1, and whether each gives it 1."""
    flags = {name: _flag(cell) for name, cell in row.cells.items() if is_row_weight(name)}
    return {name: flag for name, flag in flags.items() if flag is not None}


def row_labels(rows: list[Row]) -> list[Any]:
    """Whether each row is to be learned, as in KTO's sets. None for all if no `label` says so."""
    cells = (row.cells.get("label") for row in rows)
    texts = [
        "" if is_blank(cell) else str(cell).strip().casefold().removesuffix(".0") for cell in cells
    ]
    if "false" not in texts and not ("0" in texts and {*texts} <= {"0", "1", ""}):
        return [text == "true" or None for text in texts]
    for row, text in zip(rows, texts, strict=True):
        if text not in ("true", "false"):  # 0 and 1 may as well be classes.
            raise row.error(f"label must be true or false, got {text!r}. --learn-all ignores it")
    return [text == "true" for text in texts]
