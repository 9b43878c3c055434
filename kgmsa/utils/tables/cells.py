"""Convert table cells to strings and numbers."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kgmsa.errors import DataError

_MAX_EXACT_INTEGER = 2**53


def format_cell(cell: Any) -> str:
    """Return ``cell`` as a stripped string, or an empty string for a missing value."""
    if isinstance(cell, str):
        return cell.strip()
    if pd.isna(cell):
        return ""
    # pandas converts an integer column to floats if a value is missing.
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < _MAX_EXACT_INTEGER:
        return str(int(cell))
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def parse_number(cell: str) -> float:
    """Parse ``cell`` as a finite number, or return NaN. A comma is always a decimal separator."""
    if "_" in cell:  # float() reads 1_1 as 11
        return math.nan
    try:
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def parse_numbers(table: pd.DataFrame, column: str, path: Path) -> np.ndarray:
    """Return a column as finite float64 values; raise ``DataError`` for an invalid cell."""
    numbers = np.array([parse_number(cell) for cell in table[column]], np.float64)
    for line in table.index[np.isnan(numbers)]:
        cell = table.at[line, column]
        raise DataError(f"{path}, line {line}: {column} must be a number, not {cell!r}")
    return numbers
