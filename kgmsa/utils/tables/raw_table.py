"""A table's header and numbered rows, independent of the file format."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pandas as pd

from kgmsa.errors import DataError

T = TypeVar("T")

#: A row's number and its cells.
Row = tuple[int, list[Any]]

#: The number of rows that are searched for the header.
HEADER_SEARCH_ROWS = 20


@dataclass
class RawTable:
    """A table's header and cells, before type conversion.

    Args:
        name: Names the table in messages.
        unit: The unit of the 1-based row numbers: ``line``, ``row`` or ``entry``.
        header: The columns' names, stripped and in lower case.
        rows: The cells by row number, one for each column.
        errors: An error message by row number, for each row that could not be parsed.
        notes: Messages for the user about how the table was read.
        original_header: The names in their original letter case, for a delimited file.
        has_header: If false, the names in ``header`` are the columns' 1-based positions.
        empty_rows: The numbers of the rows that have cells, all empty. They are not in ``rows``.
        blank_line_count: The number of lines between rows that have no cells at all.
    """

    name: str
    unit: str
    header: list[str]
    rows: dict[int, list[Any]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    original_header: list[str] = field(default_factory=list)
    has_header: bool = True
    empty_rows: list[int] = field(default_factory=list)
    blank_line_count: int = 0

    def add_row(self, row_number: int, cells: list[Any]) -> None:
        """Add a row, padded or trimmed to the header's width; record an error for extra values."""
        width = len(self.header)
        if any(cell != "" for cell in cells[width:]):
            self.errors[row_number] = (
                f"{len(cells)} cells for {width} columns; name every column, "
                "and put quotation marks around a cell that contains the delimiter"
            )
        else:
            self.rows[row_number] = cells if len(cells) == width else (cells + [""] * width)[:width]

    def restore_empty_rows(self) -> None:
        """Move ``empty_rows`` into ``rows``, in file order."""
        if self.empty_rows:
            restored = {number: [""] * len(self.header) for number in self.empty_rows}
            self.rows, self.empty_rows = dict(sorted((self.rows | restored).items())), []

    def get_column_index(self, name: str) -> int:
        """Return the index of the column ``name``; raise ``DataError`` if it is duplicated."""
        positions = [str(index + 1) for index, other in enumerate(self.header) if other == name]
        if len(positions) > 1:
            raise DataError(
                f"{self.name} has more than one column named {name}, "
                f"at positions {', '.join(positions)}"
            )
        return self.header.index(name)

    def check_columns_and_rows(self, used_columns: Collection[str]) -> None:
        """Raise ``DataError`` for a duplicate among ``used_columns``, or the first invalid row."""
        repeated_names = {name for name, count in Counter(self.header).items() if count > 1}
        for name in used_columns:
            if name and name in repeated_names:
                self.get_column_index(name)
        for number, message in self.errors.items():
            raise DataError(f"{self.name}, {self.unit} {number}: {message}")

    def to_frame(self, used_columns: Collection[str]) -> pd.DataFrame:
        """Validate the table, and return those of ``used_columns`` that exist, as strings."""
        self.check_columns_and_rows(used_columns)
        table = pd.DataFrame(list(self.rows.values()), list(self.rows), self.header, dtype=str)
        return table[[name for name in self.header if name and name in used_columns]]

    def report_title_rows(self, row_count: int) -> None:
        """Report the number of non-blank rows above the header."""
        if row_count:
            self.notes.append(f"ignored {row_count:,} row(s) of {self.name} above the header")


def normalize_header_names(cells: Iterable[Any]) -> list[str]:
    """Return a row's cells as column names."""
    return [str(cell).strip().lower() for cell in cells]


def find_header(
    top_rows: Mapping[T, list[Row]], expected_names: Collection[str], sufficient_matches: int
) -> tuple[T, Row]:
    """Return the key in ``top_rows`` and the row that is most likely the header.

    Args:
        top_rows: The first rows for each delimiter or sheet.
        expected_names: Names that the header may contain.
        sufficient_matches: The first row with this many expected names is the header.
    """

    def rank_candidate(candidate: tuple[T, Row]) -> tuple[int, int, int]:
        number, names = candidate[1]
        match_count = min(len({*expected_names} & {*names}), sufficient_matches)
        # Without a match, prefer the widest row, so that errors can list the actual columns.
        return match_count, 0 if match_count else sum(map(bool, names)), -number

    candidates = [
        (key, (number, normalize_header_names(cells)))
        for key, rows in top_rows.items()
        for number, cells in rows
    ]
    return max(candidates, key=rank_candidate)
