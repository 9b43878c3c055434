"""Write CSV that is safe against formula injection."""

import re
from typing import Any

import pandas as pd

# A spreadsheet evaluates a cell that starts with =, +, - or @, and in many locales it splits cells
# at semicolons. MOSEI ids such as "-3g5yACwYnA$_$10" are exempt: they cannot call a function, and
# they are join keys.
_FORMULA_PATTERN = re.compile(r'(?:\A(?!-[\w$.-]*\Z)|(?<=[;\t]))(?=[\s"]*[=+\-@])')


def format_csv(table: pd.DataFrame, float_format: str | None = None) -> str:
    """Return CSV in which no text can act as a spreadsheet formula."""
    text_columns = table.select_dtypes(exclude="number").map(_escape_formula)
    escaped = table.assign(**text_columns).rename(columns=_escape_formula)
    return escaped.to_csv(index=False, float_format=float_format, lineterminator="\n")


def _escape_formula(cell: Any) -> Any:
    return _FORMULA_PATTERN.sub("'", cell) if isinstance(cell, str) else cell
