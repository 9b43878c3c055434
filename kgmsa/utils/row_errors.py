"""Collect the errors in a table's rows, so that they are reported together."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kgmsa.errors import BadRowsError, DataError

MAX_PRINTED_ERRORS = 20


def truncate_errors(messages: Sequence[str]) -> list[str]:
    """Return the messages to print. If some are omitted, write all to a temporary file."""
    printed = list(messages[:MAX_PRINTED_ERRORS])
    if not (omitted_count := len(messages) - len(printed)):
        return printed
    try:
        with tempfile.NamedTemporaryFile(prefix="kgmsa-rows-", suffix=".txt", delete=False) as file:
            file.write("\n".join([*messages, ""]).encode(errors="backslashreplace"))
        location = f"the full list is in {file.name}"
    except OSError as error:
        location = f"the full list could not be written: {error}"
    return [*printed, f"{omitted_count:,} more; {location}"]


class RowErrorCollector:
    """Collects error messages by row number.

    Args:
        location_prefix: The text before a row number, such as ``reviews.csv, line``.
        skip: Whether to skip invalid rows instead of raising an error.
    """

    def __init__(self, location_prefix: str, skip: bool) -> None:
        #: Row number by sample id, for errors that occur when a sample's files are read.
        self.rows_by_id: Mapping[str, int] = {}
        self._location_prefix, self._skip = location_prefix, skip
        self._errors_by_row: dict[int, list[str]] = defaultdict(list)

    def add(self, row: int, message: str) -> None:
        """Record an error for the row number ``row``."""
        self._errors_by_row[row].append(" ".join(message.split()))

    def add_sample(self, sample_id: str, message: str) -> None:
        """Record an error for the row of ``sample_id``."""
        self.add(self.rows_by_id[sample_id], message)

    @property
    def rows(self) -> list[int]:
        """The sorted numbers of the invalid rows."""
        return sorted(self._errors_by_row)

    @property
    def has_fatal_errors(self) -> bool:
        """Whether :meth:`check` will raise."""
        return bool(self._errors_by_row) and not self._skip

    def format_messages(self) -> list[str]:
        """Return one message for each invalid row."""
        return [
            f"{self._location_prefix} {row}: {'; '.join(self._errors_by_row[row])}"
            for row in self.rows
        ]

    def check(self) -> None:
        """Raise ``BadRowsError`` if there are invalid rows and ``skip`` is false."""
        if self.has_fatal_errors:
            raise self._build_error("Fix them, or skip them with --skip-bad-rows")

    def prepend_to(self, error: DataError) -> DataError:
        """Return ``error`` prefixed with the invalid rows, whose removal may have caused it."""
        return self._build_error(f"Without them, {error}") if self._errors_by_row else error

    def _build_error(self, advice: str) -> BadRowsError:
        heading = f"{len(self._errors_by_row):,} row(s) cannot be used:"
        messages = truncate_errors(self.format_messages())
        return BadRowsError("\n  ".join([heading, *messages]) + f"\n{advice}")
