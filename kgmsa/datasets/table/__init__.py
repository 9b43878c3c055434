"""The reader of a custom table of texts, labels and media files."""

from kgmsa.datasets.table.columns import FILE_COLUMNS, convert_to_row
from kgmsa.datasets.table.reader import Table, get_column_mapping
from kgmsa.datasets.table.rows import TableRows

__all__ = ["FILE_COLUMNS", "Table", "TableRows", "convert_to_row", "get_column_mapping"]
