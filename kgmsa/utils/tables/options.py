"""The options for reading a table."""

from collections.abc import Collection
from dataclasses import dataclass

from kgmsa.errors import ConfigError


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a table.

    Args:
        encoding: The codec of a text file; ``None`` to detect it.
        header: Whether a delimited file or a sheet has a header row; ``None`` to detect it.
        positions: The 1-based positions of the columns that are selected by position.
        drop_extra_cells: Whether to ignore a sheet's cells to the right of its header.
        max_rows: The limit on a delimited file's lines after the first; ``None`` for no limit.
        all_columns: Whether to read a Parquet file's unexpected columns too.
    """

    encoding: str | None = None
    header: bool | None = None
    positions: Collection[int] = ()
    drop_extra_cells: bool = False
    max_rows: int | None = None
    all_columns: bool = False

    def check_supported(
        self, source: object, supports_encoding: bool = False, supports_header: bool = False
    ) -> None:
        """Raise ``ConfigError`` for an option that is set, but not supported by ``source``."""
        if self.encoding is not None and not supports_encoding:
            raise ConfigError(f"--encoding does not apply to {source}; it requires a text file")
        if self.header is not None and not supports_header:
            raise ConfigError(
                f"--{'' if self.header else 'no-'}header does not apply to {source}; "
                "it requires a delimited text file or a workbook"
            )
