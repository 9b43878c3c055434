"""Decide whether a table has a header row, and find it."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from kgmsa.errors import DataError
from kgmsa.utils.tables.cells import parse_number
from kgmsa.utils.tables.options import ReadOptions
from kgmsa.utils.tables.raw_table import Row, find_header, normalize_header_names

T = TypeVar("T")

#: Longer numbers, such as years, are column names.
_COLUMN_POSITION_PATTERN = re.compile("[0-9]{1,3}")


def is_position(name: str) -> bool:
    """Return whether a column name can also be a 1-based column position."""
    return _COLUMN_POSITION_PATTERN.fullmatch(name) is not None


def make_position_names(column_count: int) -> list[str]:
    """Return the column names of a table without a header."""
    return [str(position) for position in range(1, column_count + 1)]


def is_numbered_header(names: Iterable[str]) -> bool:
    """Return whether ``names`` count from 0 or 1, as those of pandas's unnamed columns do."""
    non_empty = list(filter(None, names))
    positions = make_position_names(len(non_empty))
    return len(non_empty) > 1 and non_empty in (positions, ["0", *positions[:-1]])


def get_modal_width(rows: list[Row]) -> tuple[int, int]:
    """Return the most common cell count, and the number of rows that have it."""
    return Counter(len(cells) for _, cells in rows).most_common(1)[0]


def select_header(
    table_name: str,
    top_rows: Mapping[T, list[Row]],
    default_key: T,
    expected_names: Collection[str],
    options: ReadOptions,
) -> tuple[T, Row | None]:
    """Return the selected key of ``top_rows``, and the header row or ``None`` if there is none.

    Args:
        table_name: Names the table in messages.
        top_rows: The first rows for each delimiter or sheet.
        default_key: The delimiter or sheet to use if no row has an expected name.
        expected_names: Names that the header may contain.
        options: Whether there is a header, and the selected column positions.
    """
    if options.header is False:
        return default_key, None
    # Data rows contain numbers too, so a number does not identify the header.
    names = {name for name in expected_names if not is_position(name)}
    key, (row_number, header) = find_header(top_rows, names, sufficient_matches=2)
    match_count = len(names.intersection(header))
    first_row_number, first_cells = top_rows[default_key][0]
    first_row = first_row_number, normalize_header_names(first_cells)
    # A single match further down may be a data cell such as "video".
    if match_count > 1 or (match_count and (row_number == first_row_number or options.header)):
        return key, (row_number, header)
    if is_numbered_header(first_row[1]) or (options.header and options.positions):
        return default_key, first_row
    if not options.positions:
        return key, (row_number, header)
    if _starts_with_data(top_rows[default_key], options.positions):
        return default_key, None
    raise DataError(
        f"cannot determine whether the first row of {table_name} is a header; "
        "pass --header or --no-header"
    )


def _starts_with_data(rows: list[Row], positions: Collection[int]) -> bool:
    """Return whether a selected cell of the first row is a number, or recurs in its column."""
    first_cells, *other_rows = (cells for _, cells in rows)
    return any(
        not math.isnan(parse_number(cell))
        or any(cells[index : index + 1] == [cell] for cells in other_rows if cells != first_cells)
        for index, cell in enumerate(first_cells)
        if cell and index + 1 in positions
    )
