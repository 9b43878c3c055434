"""Read and write tables: delimited text, JSON, Parquet and Excel workbooks."""

from kgmsa.utils.tables.cells import format_cell, parse_number, parse_numbers
from kgmsa.utils.tables.delimited import read_delimited, read_delimited_frame
from kgmsa.utils.tables.formats import TableSource, open_table
from kgmsa.utils.tables.options import ReadOptions
from kgmsa.utils.tables.raw_table import RawTable
from kgmsa.utils.tables.writing import format_csv

__all__ = [
    "RawTable",
    "ReadOptions",
    "TableSource",
    "format_cell",
    "format_csv",
    "open_table",
    "parse_number",
    "parse_numbers",
    "read_delimited",
    "read_delimited_frame",
]
