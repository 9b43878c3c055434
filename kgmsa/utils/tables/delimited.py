"""Text files delimited by commas, semicolons, tabs or pipes."""

import math
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from kgmsa.errors import DataError
from kgmsa.utils.decoding import read_text
from kgmsa.utils.tables.cells import parse_number
from kgmsa.utils.tables.header import get_modal_width, make_position_names, select_header
from kgmsa.utils.tables.options import ReadOptions
from kgmsa.utils.tables.quoting import parse_lines, parse_top_rows, split_lines
from kgmsa.utils.tables.raw_table import RawTable, Row, find_header

_DELIMITERS = ",;\t|"
#: The number of characters that are searched for the header.
_HEADER_SEARCH_CHARACTERS = 1_000_000
#: The fraction of a headerless file's first rows that a delimiter must split evenly.
_MIN_REGULAR_FRACTION = 0.8
_MAX_NOTED_SPANS = 5


def read_delimited_frame(
    path: Path, required_columns: Sequence[str], headerless_columns: Sequence[str] | None = None
) -> pd.DataFrame:
    """Read a table of stripped strings, indexed by 1-based line number.

    Column names are lower-cased and stripped. Blank rows and rows above the header are skipped.

    Args:
        path: A file delimited by commas, semicolons, tabs or pipes.
        required_columns: Lower-case names of the columns that are required, in any order.
        headerless_columns: The columns of a file without a header, which is rejected by default.
    """
    text = read_text(path)
    top_rows = _parse_top_rows_by_delimiter(path, text)
    raw_table = _parse_table(
        path, text, *_find_required_header(path, top_rows, required_columns, headerless_columns)
    )
    if not len(table := raw_table.to_frame(raw_table.header)):
        raise DataError(f"{path} has a header but no rows")
    return table


def read_delimited(
    path: Path, expected_names: Collection[str], options: ReadOptions | None = None
) -> RawTable:
    """Read ``path`` with the delimiter that yields a header containing ``expected_names``."""
    options = options or ReadOptions()
    decoding_notes: list[str] = []
    text = read_text(path, decoding_notes, options.encoding)
    if options.max_rows is not None and text.count("\n") > options.max_rows + 1:
        raise DataError(f"{path} has more rows than the limit of {options.max_rows:,}")
    top_rows = _parse_top_rows_by_delimiter(path, text)
    default_delimiter = _detect_delimiter(path, top_rows)
    delimiter, header = select_header(
        str(path), top_rows, default_delimiter, expected_names, options
    )
    if header is None:
        header = 0, make_position_names(get_modal_width(top_rows[delimiter])[0])
    raw_table = _parse_table(path, text, delimiter, header)
    raw_table.notes += decoding_notes
    return raw_table


def _detect_delimiter(path: Path, top_rows: dict[str, list[Row]]) -> str:
    """Return the delimiter that splits the most rows evenly, or else the suffix's default."""
    suffix_delimiter = "," if path.suffix.lower() == ".csv" else "\t"

    def rank_delimiter(delimiter: str) -> tuple[int, bool]:
        width, row_count = get_modal_width(top_rows[delimiter])
        if width > 1 and row_count >= _MIN_REGULAR_FRACTION * len(top_rows[delimiter]):
            # The comma ranks last in a tie: in "good;0,5" it is a decimal separator.
            return row_count, delimiter != ","
        return 0, delimiter == suffix_delimiter

    return max(filter(top_rows.get, top_rows), key=rank_delimiter)


def _parse_table(path: Path, text: str, delimiter: str, header: Row) -> RawTable:
    header_line, names = header
    parsed = parse_lines(text, delimiter, header_line, len(names))
    raw_table = RawTable(str(path), "line", names, errors=parsed.errors, has_header=header_line > 0)
    raw_table.original_header = parsed.rows.get(header_line, names)
    # Spreadsheets append rows of delimiters, whereas a lone "" is an explicit empty cell.
    content_lines = (
        line for line, cells in reversed(parsed.rows.items()) if any(cells) or len(cells) == 1
    )
    last_line = max([next(content_lines, 0), *parsed.errors])
    title_row_count = 0
    for line, cells in parsed.rows.items():
        if line <= header_line:
            title_row_count += line < header_line and any(cells)
        elif any(cells):
            raw_table.add_row(line, cells)
        elif line <= last_line and cells:
            raw_table.empty_rows.append(line)
        elif line <= last_line:
            raw_table.blank_line_count += 1
    raw_table.report_title_rows(title_row_count)
    if span_count := len(parsed.last_lines):
        noted_spans = islice(parsed.last_lines.items(), _MAX_NOTED_SPANS)
        raw_table.notes.append(
            f"{span_count:,} row(s) of {path} have a quoted cell that spans lines: "
            + ", ".join(f"{first}-{last}" for first, last in noted_spans)
            + (", ..." if span_count > _MAX_NOTED_SPANS else "")
        )
    return raw_table


def _parse_top_rows_by_delimiter(path: Path, text: str) -> dict[str, list[Row]]:
    """Return the first rows for each candidate delimiter, ignoring quoting errors."""
    top_rows, lines = {}, split_lines(text[:_HEADER_SEARCH_CHARACTERS])
    # In a single-column file, only the extension determines the delimiter.
    for candidate in "\t" * (path.suffix.lower() in (".tsv", ".txt")) + _DELIMITERS:
        top_rows[candidate] = parse_top_rows(lines, candidate)
    if not any(top_rows.values()):
        raise DataError(f"{path} contains no table: it is empty, or a quotation mark is not closed")
    return top_rows


def _find_required_header(
    path: Path,
    top_rows: dict[str, list[Row]],
    required_columns: Sequence[str],
    headerless_columns: Sequence[str] | None,
) -> tuple[str, Row]:
    """Return the delimiter and the header, whose line number is 0 for a headerless file."""
    delimiter, (line, names) = find_header(
        top_rows, required_columns, sufficient_matches=len(required_columns)
    )
    missing = [name for name in required_columns if name not in names]
    if not missing:
        return delimiter, (line, names)
    # A data row may contain a column name too, but it then also contains a number.
    if len(missing) < len(required_columns) and all(
        math.isnan(parse_number(name)) for name in names
    ):
        raise DataError(f"{path}, line {line}: the header has no column {', '.join(missing)}")
    if headerless_columns:
        widths = range(
            max(map(headerless_columns.index, required_columns)) + 1, len(headerless_columns) + 1
        )
        match_counts = {
            candidate: sum(len(cells) in widths for _, cells in rows)
            for candidate, rows in top_rows.items()
        }
        # The comma ranks last in a tie: in "good;0,5" it is a decimal separator.
        delimiter = max(reversed(_DELIMITERS), key=match_counts.__getitem__)
        if match_counts[delimiter]:
            return delimiter, (0, list(headerless_columns))
    raise DataError(
        f"{path} needs a header row that names the columns {', '.join(required_columns)}"
    )
