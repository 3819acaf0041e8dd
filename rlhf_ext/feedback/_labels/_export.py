"""Exports a store's labels as JSON Lines, or as a JSON array."""

import json
from pathlib import Path

from rlhf_ext._data import write_text
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels._files import FORMAT_VERSION
from rlhf_ext.feedback._labels._store import Store

_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods", ".gz", ".zip")


def export(folder: Path, path: Path) -> int:
    """Writes the labels of the run in `folder` to a new file, and returns how many there are."""
    if (suffix := path.suffix.lower()) in _OTHER_FORMATS:
        raise UserValueError(f"--export writes .jsonl or .json, not {suffix}: got {path}")
    if path.exists():
        raise UserValueError(f"{path} exists: choose another name for --export")
    conversations = (store := Store(folder, upgrade=False)).conversations()
    rows = [
        {
            "format": FORMAT_VERSION,
            "query_id": answer.query.id,
            "prompt": answer.query.prompt,
            **conversations.get(answer.query.id, {}),
            "responses": answer.query.responses,
            "sources": answer.query.sources,
            "best": answer.best,
            "kind": answer.kind,
            "labeler": answer.labeler,
            **({"instructions": answer.instructions} if answer.instructions else {}),
        }
        for answer in store.answers()
    ]
    values = [rows] if suffix == ".json" else rows
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))
    return len(rows)
