"""Read a table in which each row has any number of labels."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kgmsa.datasets.table import columns
from kgmsa.datasets.table.columns import ColumnNames
from kgmsa.datasets.table.labels import TaskChoice
from kgmsa.datasets.table.rows import TableRows, has_label_column
from kgmsa.utils.tables import RawTable, ReadOptions, TableSource, format_cell, parse_number

_SEPARATOR = re.compile(r"[,;|\n，；、]")
_NUMBERS = re.compile(r"[\d.\s]+")
_QUOTED = re.compile(r"""(['"])(.*?)\1""")
_BRACKETS = "[]", "()", "{}"
_FLAG_WORDS = {"true": True, "yes": True, "y": True, "x": True} | dict.fromkeys(
    ("false", "no", "n"), False
)


class MultilabelRows(TableRows):
    """Rows whose ``label`` is a JSON list of class names, or empty if it is unknown.

    The labels come from one indicator (0/1) column per class, or from a column of lists.

    Args:
        classes: The names in ``reader.classes``, if any.
        *arguments: Those of :class:`TableRows`.
        empty_means_negative: Whether an empty cell means that no class applies. If ``None``, it
            does unless the table has another notation for that.
        **options: The keyword arguments of :class:`TableRows`.
    """

    def __init__(
        self,
        classes: Sequence[object],
        *arguments: Any,
        empty_means_negative: bool | None = None,
        **options: Any,
    ) -> None:
        self.classes = tuple(map(format_cell, classes))
        self.empty_means_negative = empty_means_negative
        self._label_cells: dict[int, str] = {}
        self._indicator_columns: list[str] = []
        super().__init__(*arguments, **options)
        if self.empty_means_negative and "label" in self.table:
            self._fill_empty_cells()
        self.unused_columns = [
            name for name in self.unused_columns if name not in self._indicator_columns
        ]

    def _fill_empty_cells(self) -> None:
        """Set empty labels to ``[]``, unless all labels of the table or test split are empty."""
        is_empty = self.table["label"] == ""
        splits = self.table["split"].tolist() if "split" in self.table else [""] * len(self)
        is_test = np.array([split.lower() == "test" for split in splits], bool)
        if not is_empty.all():
            self.table.loc[is_empty & ~(is_test & is_empty[is_test].all()), "label"] = "[]"

    def _open_table(
        self, source: TableSource, expected_names: set[str], options: ReadOptions
    ) -> RawTable:
        expected_names = expected_names | {name.lower() for name in self.classes}
        options = replace(options, all_columns=not self.classes)
        return super()._open_table(source, expected_names, options)

    def _find_columns(
        self,
        raw_table: RawTable,
        names: Mapping[str, tuple[str, ...]],
        user_columns: ColumnNames,
        requested_columns: Collection[str],
    ) -> dict[str, int]:
        other_columns = [column for column in requested_columns if column != "label"]
        indices = super()._find_columns(raw_table, names, user_columns, other_columns)
        if self._require_label or has_label_column(raw_table, names, user_columns):
            indices |= columns.find_column_indices(
                raw_table, {"label": names["label"]}, user_columns
            )
        if not user_columns.get("label"):
            self._indicator_columns = self._find_indicator_columns(raw_table, indices)
        if self._indicator_columns:
            self.classes = self.classes or tuple(self._indicator_columns)
            label_indices = [*map(raw_table.get_column_index, self._indicator_columns)]
            self._read_indicators(
                {
                    row_number: [_format_cell(row[index]) for index in label_indices]
                    for row_number, row in raw_table.rows.items()
                }
            )
            return indices | {"label": label_indices[0]}
        if "label" not in indices:
            # A test table may be unlabeled, but must not lack only some of the classes' columns.
            if not self._require_label and not any(
                x.lower() in raw_table.header for x in self.classes
            ):
                return indices
            raise columns.build_missing_column_error(
                raw_table,
                "label (select it with --column label=NAME), and no 0/1 column for each of "
                + (", ".join(self.classes) or "two or more classes"),
            )
        self._read_lists({number: row[indices["label"]] for number, row in raw_table.rows.items()})
        return indices

    def _parse_cell(self, row_number: int, column: str, cell: Any) -> Any:
        if column == "label":
            return self._label_cells.get(row_number, "")
        return super()._parse_cell(row_number, column, cell)

    def _find_indicator_columns(self, raw_table: RawTable, indices: Mapping[str, int]) -> list[str]:
        if self.classes:
            names = [name.lower() for name in self.classes]
            return names if {*names} <= {*raw_table.header} else []
        if "label" in indices:
            return []
        names = []
        for index, name in enumerate(raw_table.header):
            if name and index not in indices.values():
                cells = (_format_cell(row[index]) for row in raw_table.rows.values())
                is_flag = [_parse_flag(cell) is not None for cell in cells if cell]
                # A minority of other values are invalid rows, and must not hide the column.
                if 2 * sum(is_flag) > len(is_flag):
                    names.append(name)
        return names if len(names) >= 2 else []

    def _read_indicators(self, rows: Mapping[int, list[str]]) -> None:
        flags = {
            cell: _parse_flag(cell) for cell in {cell for row in rows.values() for cell in row}
        }
        self._infer_empty_notation(has_negative_notation=False in flags.values())
        if self.empty_means_negative:
            flags[""] = False
        for row_number, row in rows.items():
            if not any(row):
                continue
            if len(row) != len(self.classes):
                message = f"the label has {len(row)} indicators for {len(self.classes)} classes"
                self.row_errors.add(row_number, message)
                continue
            cells = dict(zip(self.classes, row, strict=True))
            for name, cell in cells.items():
                if flags[cell] is None:
                    self.row_errors.add(
                        row_number, f"the label {name} must be 0 or 1, not {cell[:40]!r}"
                    )
            self._label_cells[row_number] = json.dumps(
                [name for name in cells if flags[cells[name]]]
            )

    def _read_lists(self, cells: Mapping[int, Any]) -> None:
        rows = {row_number: _split_cell(cell) for row_number, cell in cells.items()}
        vectors = [row for row in rows.values() if len(row) > 1 and _are_flags(row)]
        if 2 * len(vectors) > sum(map(bool, rows.values())) and self._are_indicators(
            vectors, rows.values()
        ):
            self.classes = self.classes or tuple(map(str, range(len(vectors[0]))))
            self._read_indicators(rows)
            return
        list_rows = {number for number, cell in cells.items() if _is_list(cell)}
        self._infer_empty_notation(has_negative_notation=bool(list_rows))
        self._label_cells = {
            number: json.dumps(row) for number, row in rows.items() if row or number in list_rows
        }

    def _are_indicators(self, vectors: list[list[str]], rows: Collection[list[str]]) -> bool:
        """Return whether ``vectors`` are indicators rather than lists of the classes 0 and 1."""
        if any(len({*vector}) < len(vector) for vector in vectors):  # names are not repeated
            return True
        names = {name.lower() for name in self.classes}
        return bool(names) and (
            all(len(row) == len(self.classes) for row in rows if row)
            or any(item.lower() not in names for vector in vectors for item in vector)
        )

    def _infer_empty_notation(self, has_negative_notation: bool) -> None:
        if self.empty_means_negative is None:
            self.empty_means_negative = not has_negative_notation


def create_rows(
    task_choice: TaskChoice,
    classes: Sequence[object],
    *arguments: Any,
    empty_means_negative: bool | None = None,
    **options: Any,
) -> TableRows:
    """Read a table for ``reader.task`` and ``reader.classes``, with ``TableRows``' arguments."""
    if task_choice == "multilabel":
        return MultilabelRows(
            classes, *arguments, empty_means_negative=empty_means_negative, **options
        )
    return TableRows(*arguments, **options)


def _format_cell(cell: Any) -> str:
    return str(cell) if pd.api.types.is_list_like(cell) else format_cell(cell)


def _parse_flag(cell: str) -> bool | None:
    return {0.0: False, 1.0: True}.get(parse_number(cell), _FLAG_WORDS.get(cell.lower()))


def _are_flags(cells: Sequence[str]) -> bool:
    return all(_parse_flag(cell) is not None for cell in cells)


def _is_list(cell: Any) -> bool:
    if isinstance(cell, str):
        return (text := cell.strip())[:1] + text[-1:] in _BRACKETS
    return pd.api.types.is_list_like(cell)


def _split_cell(cell: Any) -> list[str]:
    """Return the items of a list, of its JSON, Python or NumPy notation, or of delimited text."""
    if isinstance(cell, Mapping):
        return [str(name) for name, flag in cell.items() if _parse_flag(_format_cell(flag))]
    if pd.api.types.is_list_like(cell):
        return list(filter(None, map(_format_cell, cell)))
    text = format_cell(cell)
    if _is_list(text):
        with suppress(ValueError, RecursionError):
            return _split_cell(json.loads(text))
        text = text[1:-1]
        if quoted_items := _QUOTED.findall(text):
            return _split_cell([item for _, item in quoted_items])
    items = text.split() if _NUMBERS.fullmatch(text) else _SEPARATOR.split(text)
    return list(filter(None, map(str.strip, items)))
