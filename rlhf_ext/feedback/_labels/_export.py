"""Exports a store's labels as JSONL."""

import json
from pathlib import Path

from rlhf_ext._data import write_text
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels._files import FORMAT_VERSION
from rlhf_ext.feedback._labels._store import Store


def export(folder: Path, path: Path) -> int:
    """Writes the labels of the run in `folder` to a new file, and returns how many there are."""
    if path.exists():
        raise UserValueError(f"{path} exists: choose another name for --export")
    rows = [
        {
            "format": FORMAT_VERSION,
            "query_id": answer.query.id,
            "prompt": answer.query.prompt,
            "responses": answer.query.responses,
            "sources": answer.query.sources,
            "best": answer.best,
            "kind": answer.kind,
            "labeler": answer.labeler,
        }
        for answer in Store(folder).answers()
    ]
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return len(rows)
