"""Read one table for each split as a single table."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from kgmsa.datasets.table.columns import convert_to_row
from kgmsa.datasets.table.rows import TableRows
from kgmsa.errors import ConfigError, DataError
from kgmsa.schema import SPLIT_NAMES, SPLITS
from kgmsa.utils.row_errors import RowErrorCollector
from kgmsa.utils.tables import TableSource
from kgmsa.utils.tables.formats import TABLE_SUFFIXES

#: One table, a directory of one file per split, or a table by split name.
CorpusSource: TypeAlias = TableSource | Mapping[str, TableSource]

#: The row numbers of the n-th table are offset by n times this.
_ROW_STRIDE = 10**12
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def resolve_tables(source: Any) -> CorpusSource:
    """Return one table that can be read repeatedly, or one for each split in split order."""
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        source = _find_split_files(Path(source))
    if not isinstance(source, Mapping):
        return _resolve_table(source)
    splits = [SPLIT_NAMES.get(str(name).lower()) for name in source]
    if not splits or None in splits or len({*splits}) < len(splits):
        raise ConfigError(
            "raw must map different splits (train, valid or dev, test) to tables, "
            f"got the keys {list(source)}"
        )
    tables = dict(zip(splits, source.values(), strict=True))
    return {split: _resolve_table(tables[split]) for split in SPLITS if split in tables}


def read_split_tables(
    tables: Mapping[str, TableSource],
    read_rows: Callable[[TableSource, str], TableRows],
    skip_bad_rows: bool,
) -> TableRows:
    """Concatenate ``read_rows(table, split)`` for all ``tables``, with a ``split`` column."""
    parts = {split: read_rows(table, split) for split, table in tables.items()}
    rows = copy(next(iter(parts.values())))
    rows.name = ", ".join(part.name for part in parts.values())
    rows.notes = [note for part in parts.values() for note in part.notes]
    rows.unused_columns = list(
        dict.fromkeys(name for part in parts.values() for name in part.unused_columns)
    )
    rows.column_names = {
        column: name for part in parts.values() for column, name in part.column_names.items()
    }
    rows.row_errors = _CombinedErrorCollector(
        [part.row_errors for part in parts.values()], skip_bad_rows
    )
    frames = []
    for index, (split, part) in enumerate(parts.items()):
        note = f"{split}: {len(part):,} row(s) of {part.name}"
        if missing := [
            name for column, name in rows.column_names.items() if column not in part.table
        ]:
            note += f", which has no column {', '.join(missing)}"
        rows.notes.append(note)
        frame = part.table.reindex(columns=list({"id": ""} | rows.column_names), fill_value="")
        frames.append(frame.assign(split=split).set_axis(frame.index + index * _ROW_STRIDE))
    rows.table = pd.concat(frames).astype(object)
    if rows.table["id"].duplicated().any():
        pairs = zip(rows.table["split"], rows.table["id"], strict=True)
        rows.set_column("id", [f"{split}/{row_id}" for split, row_id in pairs])
        rows.notes.append(
            "ids are not unique across tables; prefixed with the split, as in train/1"
        )
    rows.row_errors.rows_by_id = pd.Series(rows.table.index, rows.table["id"])
    return rows


class _CombinedErrorCollector(RowErrorCollector):
    """Reports each error under the name and row number of its own table."""

    def __init__(self, collectors: Sequence[RowErrorCollector], skip: bool) -> None:
        super().__init__("", skip)
        self._collectors = collectors
        for index, collector in enumerate(collectors):
            for row in collector.rows:
                super().add(index * _ROW_STRIDE + row, "")

    def add(self, row: int, message: str) -> None:
        super().add(row, message)
        index, table_row = divmod(row, _ROW_STRIDE)
        self._collectors[index].add(table_row, message)

    def format_messages(self) -> list[str]:
        return [line for collector in self._collectors for line in collector.format_messages()]


def _resolve_table(table: Any) -> TableSource:
    if isinstance(table, str | os.PathLike):
        return Path(table)
    if isinstance(table, pd.DataFrame):
        return table
    try:
        samples = iter(table)
    except TypeError:
        raise ConfigError(
            f"a table must be a path, a data frame or a list of rows, got {type(table).__name__}"
        ) from None
    return list(map(convert_to_row, samples))


def _find_split_files(directory: Path) -> dict[str, Path]:
    """Return the table files whose names contain a split's name as a word."""
    paths = [
        (SPLIT_NAMES[word], path)
        for path in sorted(directory.glob("[!.~]*.*"))
        if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
        for word in sorted({*map(str.lower, _WORD.findall(path.stem))} & SPLIT_NAMES.keys())
    ]
    files = dict(paths)
    if "train" not in files or len({*files.values()}) < len(paths):
        found = ", ".join(f"{path.name} ({split})" for split, path in paths) or "none"
        raise DataError(
            f"{directory} is a directory; expected a table file, or one file for each split, named "
            f"like train.csv, dev.csv and test.csv (found: {found}). Select the files with "
            "--raw train=FILE --raw valid=FILE --raw test=FILE"
        )
    return files
