"""Distinguish a multiline text from rows that two stray quotation marks have merged."""

import re
from collections.abc import Sequence

#: The minimum number of rows per distinct value in a categorical column.
_MIN_ROWS_PER_CATEGORY = 10
#: A cell's match score. Prose can match a word pattern, but rarely a known value or digit pattern.
_WEAK_MATCH, _STRONG_MATCH = 1, 2


class MergedRowDetector:
    """Compares the lines of a quoted cell with the table's columns.

    Args:
        rows: The parsed rows below the header.
        column_count: The expected number of cells in a row.
        delimiter: The character between cells.
        first_line: The header line, or the first line if there is no header.
    """

    def __init__(
        self, rows: Sequence[list[str]], column_count: int, delimiter: str, first_line: str
    ) -> None:
        self._rows, self._column_count, self._delimiter = rows, column_count, delimiter
        # A delimiter before a space is punctuation, unless ``first_line`` also has a space after a
        # delimiter.
        is_padded = f"{delimiter} " in first_line
        self._separator = re.compile(re.escape(delimiter) + ("" if is_padded else "(?! )"))
        self._values_and_patterns_by_column: dict[int, tuple[set[str], set[str]]] = {}

    def is_merged(self, cells: list[str], lines: Sequence[str]) -> bool:
        """Return whether the ``lines`` that were parsed as ``cells`` are separate rows."""
        quoted_index = next((index for index, cell in enumerate(cells) if "\n" in cell), 0)
        # Prose contains commas, but not tabs.
        if self._delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            return True
        # Cells outside the quotation marks match their columns in a valid row too.
        closing_index = self._column_count - len(cells) + quoted_index
        first, *middle, last = filter(str.strip, lines)
        quoted_ranges = [
            (first, range(quoted_index + 1, self._column_count)),
            *((line, range(self._column_count)) for line in middle),
            (last, range(min(closing_index, self._column_count))),
        ]
        scores = [
            self._score_line(line, [index for index in indices if index != quoted_index])
            for line, indices in quoted_ranges
            if indices
        ]
        return sum(scores) >= _STRONG_MATCH and 2 * sum(map(bool, scores)) >= len(scores)

    def _score_line(self, line: str, indices: list[int]) -> int:
        """Return the total match score of the cells at ``indices``, or 0 if most do not match."""
        cells = self._separator.split(line)
        if len(cells) != self._column_count:
            return 0
        scores = [
            self._score_cell(cell, index) for index in indices if (cell := cells[index].strip())
        ]
        return sum(scores) if 2 * sum(map(bool, scores)) >= len(scores) else 0

    def _score_cell(self, cell: str, index: int) -> int:
        if index not in self._values_and_patterns_by_column:
            column = [cells[index] for cells in self._rows if index < len(cells)]
            values = set(column)
            is_categorical = len(values) * _MIN_ROWS_PER_CATEGORY <= len(column)
            self._values_and_patterns_by_column[index] = (
                values,
                set(() if is_categorical else map(_get_pattern, values)),
            )
        values, patterns = self._values_and_patterns_by_column[index]
        if cell in values:
            return _STRONG_MATCH
        if (pattern := _get_pattern(cell)) not in patterns:
            return 0
        return _STRONG_MATCH if "0" in pattern else _WEAK_MATCH


def _get_pattern(cell: str) -> str:
    """Replace each run of letters with ``a`` and each run of digits with ``0``."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", cell))
