"""Reads the rows of Parquet files, and of the data sets of `datasets`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlhf_ext._data._reading import check_size
from rlhf_ext._data._rows import Row, field_types, is_json, named_row
from rlhf_ext._data._splits import row_range, split_parts
from rlhf_ext._errors import UserValueError, require

_ROW_BYTES, _VALUE_BYTES = 256, 8  # The least that each takes once it is read.


def parquet_rows(path: Path, known: Sequence[str]) -> Iterator[Row]:
    import pyarrow.parquet as parquet
    from pyarrow import ArrowException

    packed = path.stat().st_size
    try:
        facts = parquet.read_metadata(path)
        groups = map(facts.row_group, range(facts.num_row_groups))
        parts = [group.column(i) for group in groups for i in range(facts.num_columns)]
        size = sum(p.total_uncompressed_size + _VALUE_BYTES * p.num_values for p in parts)
        check_size(path, size := size + _ROW_BYTES * facts.num_rows, packed)
        # A dictionary holds a text once, however many rows repeat it.
        coded = list({p.path_in_schema for p in parts if p.has_dictionary_page})
        for batch in parquet.ParquetFile(path, read_dictionary=coded).iter_batches():
            check_size(path, size := size + sum(map(_repeated_bytes, batch.columns)), packed)
        table = parquet.read_table(path)
    except (ArrowException, OSError) as error:
        raise UserValueError(f"{path} is not a whole Parquet file: {error}") from error
    return _rows(str(path), table, known)


def _repeated_bytes(array: Any) -> int:
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if not types.is_nested(array.type):
        return getattr(array, "storage", array).nbytes
    return sum(
        map(_repeated_bytes, array.flatten() if types.is_struct(array.type) else [array.values])
    )


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return any((folder / name).exists() for name in ("state.json", "dataset_dict.json"))


def type_of(data: Any) -> Any:
    """The Arrow type of an item of a `Dataset`, or of one of its columns. None for other data."""
    if not type(data).__module__.startswith("datasets.") or getattr(data, "features", None) is None:
        return None
    from datasets.features.features import get_nested_type

    return get_nested_type(data.features)


def data_set_rows(name: str, split: str, known: Sequence[str]) -> Iterator[Row]:
    """Reads a split of a saved data set, or of the one that is called `name` or `name:subset`."""
    require("train", "datasets")
    import datasets

    is_folder = Path(name).is_dir()
    try:
        if is_folder:
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(*name.split(":", 1), split=split)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserValueError(f"could not load the data set {name}: {str(error)[:400]}") from error
    size = 0
    # `load_dataset` has taken the slices itself.
    for part, within in split_parts(split) if is_folder else [(split, "")]:
        data = _saved_split(name, found, part) if is_folder else found
        rows = row_range(within, len(data))
        table = data.with_format("arrow")[rows]
        check_size(name, size := size + table.nbytes)
        yield from _rows(f"{name}:{part}".rstrip(":"), table, known, rows.start)


def _saved_split(folder: str, saved: Any, split: str) -> Any:
    """The `Dataset` that `split` names in what was saved. A blank name means the only one."""
    if not isinstance(saved, dict):
        if split not in ("", str(saved.split or "")):
            raise UserValueError(
                f"{folder} holds one data set, and no split {split}: to read all its rows, give "
                "the folder alone"
            )
        return saved
    names = ", ".join(saved)
    if (split or names) not in saved:
        raise UserValueError(f"{folder} has the splits {names}: name one, as {folder}:SPLIT")
    return saved[split or names]


def _rows(name: str, table: Any, known: Sequence[str], start: int = 0) -> Iterator[Row]:
    """The table's rows. `start` is the number of rows before it in its data set."""
    columns, types = [], field_types(table.schema)
    for title, column in zip(table.column_names, table.columns, strict=True):
        # Python's times have no nanoseconds.
        cells = (
            column.cast("string") if getattr(column.type, "unit", "") == "ns" else column
        ).to_pylist()
        has_json = "arrow.json" in str(column.type)
        try:
            columns.append([_decoded(cell, column.type) for cell in cells] if has_json else cells)
        except ValueError as error:
            raise UserValueError(
                f"{name}: the column {title} is not valid JSON: {error}"
            ) from error
    for number, cells in enumerate(zip(*columns, strict=True), start + 1):
        named = zip(table.column_names, cells, strict=True)
        yield named_row(f"{name}, row {number}", named, known, "arrow")._replace(types=types)


def _decoded(value: Any, kind: Any) -> Any:
    """Parses the parts of a value that are stored as JSON text."""
    if isinstance(value, dict):
        return {name: _decoded(part, kind[name].type) for name, part in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(part, kind.value_type) for part in value]
    return json.loads(value) if is_json(kind) and value else value
