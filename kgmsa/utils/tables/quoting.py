"""Parse delimited lines, distinguishing CSV quoting from literal and stray quotation marks."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from kgmsa.utils.tables.merged_rows import MergedRowDetector
from kgmsa.utils.tables.raw_table import HEADER_SEARCH_ROWS, Row

#: Many programs write these delimiters without quoting or escaping any cell.
_UNQUOTED_DELIMITERS = "\t|"
_ESCAPED_CELL = re.compile(r'"[^"]*(""[^"]*)+"')


@dataclass
class ParsedLines:
    """The result of parsing, keyed by the 1-based number of each row's first line.

    Args:
        rows: The stripped cells. A blank line has none.
        errors: A message for each line that could not be parsed.
        last_lines: The last line of each row that spans several.
    """

    rows: dict[int, list[str]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    last_lines: dict[int, int] = field(default_factory=dict)

    def add_error(
        self, lines: Sequence[str], first_line: int, last_line: int, message: str
    ) -> None:
        """Report every line from ``first_line`` to ``last_line``, so that each counts as a row."""
        self.errors[first_line] = message
        for line_number in range(first_line + 1, last_line + 1):
            if lines[line_number - 1].strip():
                self.errors[line_number] = (
                    f"it is inside the quoted cell that starts on line {first_line}"
                )


def split_lines(text: str) -> list[str]:
    """Split at CR, LF and CRLF only; ``str.splitlines`` also splits at Unicode separators."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    content = io.BytesIO(text.encode(errors="replace"))
    return io.TextIOWrapper(content, "utf-8").readlines()


def iterate_rows(lines: Sequence[str], delimiter: str, parsed: ParsedLines) -> Iterator[Row]:
    """Yield each row with its line number, and record errors and line spans in ``parsed``."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while (first_line := reader.line_num + 1) <= len(lines):
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            last_line = reader.line_num
            span = (
                f"; one quoted cell spans lines {first_line}-{last_line}"
                if last_line > first_line
                else ""
            )
            parsed.add_error(
                lines, first_line, last_line, f"{error}{span}; check the quotation marks"
            )
            continue
        if reader.line_num > first_line:
            parsed.last_lines[first_line] = reader.line_num
        yield first_line, [] if len(cells) == 1 and lines[first_line - 1].isspace() else cells


def parse_top_rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    """Return the first non-empty rows, from which the delimiter and the header are detected."""
    parsed = ParsedLines()
    non_empty_rows = (row for row in iterate_rows(lines, delimiter, parsed) if any(row[1]))
    rows = list(islice(non_empty_rows, HEADER_SEARCH_ROWS))
    if delimiter in _UNQUOTED_DELIMITERS:
        # A literal quotation mark must not hide the rows that follow it.
        line_numbers = (
            line_number
            for line_number in parsed.errors
            if delimiter in lines[line_number - 1].strip()
        )
        rows += [
            (line_number, _split_literally(lines[line_number - 1], delimiter))
            for line_number in islice(line_numbers, HEADER_SEARCH_ROWS)
        ]
    return sorted(rows)[:HEADER_SEARCH_ROWS]


def parse_lines(text: str, delimiter: str, header_line: int, column_count: int) -> ParsedLines:
    """Parse a file with CSV quoting or, if that gives fewer errors, with literal quotation marks.

    Args:
        text: The file's content.
        delimiter: The character between cells.
        header_line: The header's line number, or 0 if there is no header.
        column_count: The expected number of cells in a row.
    """
    lines, parsed = split_lines(text), ParsedLines()
    parsed.rows = dict(iterate_rows(lines, delimiter, parsed))
    _reject_merged_rows(lines, delimiter, header_line, column_count, parsed)
    parsed.errors = {line: error for line, error in parsed.errors.items() if line > header_line}
    has_quoted_header = header_line and lines[header_line - 1].startswith('"')
    if not parsed.errors or delimiter not in _UNQUOTED_DELIMITERS or has_quoted_header:
        return parsed
    literal_rows = {
        line_number: _split_literally(line, delimiter) for line_number, line in enumerate(lines, 1)
    }
    # Only lines with quotation marks, or inside a quoted cell, parse differently.
    mismatch_count = sum(
        len(cells) != column_count or any(map(_ESCAPED_CELL.fullmatch, cells))
        for line_number, cells in literal_rows.items()
        if line_number > header_line and any(cells) and cells != parsed.rows.get(line_number)
    )
    return ParsedLines(literal_rows) if mismatch_count < len(parsed.errors) else parsed


def _split_literally(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in line.split(delimiter)] if line.strip() else []


def _reject_merged_rows(
    lines: Sequence[str], delimiter: str, header_line: int, column_count: int, parsed: ParsedLines
) -> None:
    """Move each multiline row that consists of several complete rows to ``parsed.errors``."""
    spans = {
        first_line: last_line
        for first_line, last_line in parsed.last_lines.items()
        if first_line > header_line
    }
    if not spans:
        return
    data_rows = [cells for line_number, cells in parsed.rows.items() if line_number > header_line]
    detector = MergedRowDetector(data_rows, column_count, delimiter, lines[max(header_line - 1, 0)])
    for first_line, last_line in spans.items():
        if detector.is_merged(parsed.rows[first_line], lines[first_line - 1 : last_line]):
            del parsed.rows[first_line], parsed.last_lines[first_line]
            message = (
                f"one quoted cell spans lines {first_line}-{last_line}, which look like separate "
                "rows; "
                "check the quotation marks"
            )
            parsed.add_error(lines, first_line, last_line, message)
