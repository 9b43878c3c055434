"""Open a user's table: delimited text, JSON, Parquet, a workbook, or one in memory."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from kgmsa.errors import DataError
from kgmsa.utils.tables.cells import format_cell
from kgmsa.utils.tables.delimited import read_delimited
from kgmsa.utils.tables.header import make_position_names, select_header
from kgmsa.utils.tables.json_tables import fill_from_mappings, read_json_table
from kgmsa.utils.tables.options import ReadOptions
from kgmsa.utils.tables.raw_table import HEADER_SEARCH_ROWS, RawTable, Row, normalize_header_names

#: A file, a data frame, or one mapping per row.
TableSource: TypeAlias = str | Path | pd.DataFrame | Iterable[Mapping[str, Any]]

MAX_BYTES = 2 * 10**9
_IN_MEMORY_NAME = "the table"


def open_table(
    source: TableSource, expected_names: Collection[str], options: ReadOptions | None = None
) -> RawTable:
    """Read a table whose header contains some of ``expected_names``, ignoring case."""
    options = options or ReadOptions()
    if isinstance(source, str | Path):
        path = _validate_path(Path(source))
        return _READERS[path.suffix.lower()](path, expected_names, options)
    options.check_supported("a table in memory")
    if isinstance(source, pd.DataFrame):
        rows = enumerate(source.astype(object).to_numpy().tolist(), 1)
        return RawTable(_IN_MEMORY_NAME, "row", normalize_header_names(source.columns), dict(rows))
    return fill_from_mappings(RawTable(_IN_MEMORY_NAME, "row", []), dict(enumerate(source, 1)))


def _validate_path(path: Path) -> Path:
    if not path.exists() or path.is_dir():
        problem = "is a directory" if path.exists() else "does not exist"
        raise DataError(f"{path} {problem}; expected a table file")
    if path.stat().st_size > MAX_BYTES:
        raise DataError(
            f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB; split the file"
        )
    if path.suffix.lower() not in _READERS:
        raise DataError(
            f"unsupported extension {path.suffix!r} in table path {path}; "
            f"save it as {' '.join(_READERS).strip()}"
        )
    return path


def _read_parquet(path: Path, expected_names: Collection[str], options: ReadOptions) -> RawTable:
    # Not pandas, which would convert long ids to floats if one is missing.
    from pyarrow import ArrowException, parquet

    options.check_supported(path)
    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            selected = {
                name
                for position, name in enumerate(names, 1)
                if options.all_columns
                or normalize_header_names([name])[0] in expected_names
                or position in options.positions
            }
            table = file.read(list(selected))
        # A repeated name has several columns, in file order.
        indices = {name: iter(table.schema.get_all_field_indices(name)) for name in selected}
        columns = [
            table[next(indices[name])].to_pylist() if name in selected else [None] * len(table)
            for name in names
        ]
        rows = list(map(list, zip(*columns, strict=True)))
    except (ArrowException, OSError, ValueError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from error
    return RawTable(str(path), "row", normalize_header_names(names), dict(enumerate(rows, 1)))


def _read_workbook(path: Path, expected_names: Collection[str], options: ReadOptions) -> RawTable:
    options.check_supported(path, supports_header=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            sheets = _read_sheets(path)
    except Exception as error:  # a corrupt workbook fails in the zip, XML or Excel layer
        raise DataError(f"cannot read {path} as a spreadsheet: {error}") from error
    top_rows = {title: rows[:HEADER_SEARCH_ROWS] for title, rows in sheets.items() if rows}
    if not top_rows:
        raise DataError(f"{path} contains no table: it is empty")
    title, detected_header = select_header(
        str(path), top_rows, next(iter(top_rows)), expected_names, options
    )
    column_count = max(len(cells) for _, cells in sheets[title])
    header_row, header = detected_header or (0, make_position_names(column_count))
    matched_names = {*expected_names} & {*header} if detected_header else set()
    matching_sheets = [
        sheet
        for sheet, rows in top_rows.items()
        if any(matched_names <= {*normalize_header_names(cells)} for _, cells in rows)
    ]
    if (matched_names or options.positions) and len(matching_sheets) > 1:
        raise DataError(
            f"{path} has several sheets with matching columns ({', '.join(matching_sheets)}); keep "
            "only one sheet"
        )
    raw_table = RawTable(str(path), "row", header, has_header=detected_header is not None)
    data_rows = [row for row in sheets[title] if row[0] > header_row]
    for number, cells in data_rows:
        raw_table.add_row(number, cells[: len(header)] if options.drop_extra_cells else cells)
    non_empty_rows = {number for number, _ in data_rows}
    row_numbers = range(header_row + 1, sheets[title][-1][0])
    raw_table.empty_rows = [number for number in row_numbers if number not in non_empty_rows]
    raw_table.report_title_rows(len(sheets[title]) - len(data_rows) - raw_table.has_header)
    if len(top_rows) > 1:
        raw_table.notes.append(f"read only the sheet {title!r} of {path}")
    return raw_table


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    """Return each sheet's rows that are not blank."""
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    sheets = {}
    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs declare too few rows
            rows = ([unescape(format_cell(cell)) for cell in cells] for cells in sheet.values)
            sheets[sheet.title] = [row for row in enumerate(rows, 1) if any(row[1])]
    return sheets


_READERS: dict[str, Callable[[Path, Collection[str], ReadOptions], RawTable]] = {
    **dict.fromkeys(["", ".csv", ".tsv", ".txt"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json_table),
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
}
TABLE_SUFFIXES = tuple(_READERS)
