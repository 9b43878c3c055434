"""Read a lexicon file: a user's table, or VADER, AFINN, NRC-VAD or SenticNet as published."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kgmsa.errors import DataError
from kgmsa.knowledge import senticnet
from kgmsa.knowledge.words import compute_concept_key
from kgmsa.utils.decoding import read_text
from kgmsa.utils.logging import logger
from kgmsa.utils.tables import (
    ReadOptions,
    open_table,
    parse_number,
    parse_numbers,
    read_delimited,
    read_delimited_frame,
)


class Entry(NamedTuple):
    """A concept, its polarity label or ``""``, its unscaled value, and its line in a file."""

    concept: str
    label: str
    value: float
    line_number: int = 0


@dataclass(frozen=True)
class LexiconFile:
    """A file's entries, and the lowest and highest value of its format if that defines them."""

    entries: list[Entry]
    scale: tuple[float, float] | None = None


class _ColumnSchema(NamedTuple):
    """The names of the value and label columns. Published formats may repeat a concept."""

    value_column: str | None
    label_column: str | None = None
    is_published: bool = True


_CONCEPT_COLUMNS = "concept", "word", "term"
_COLUMN_SCHEMAS = (
    _ColumnSchema("polarity intensity", "polarity value"),  # SenticNet's spreadsheet
    _ColumnSchema("value", is_published=False),
    _ColumnSchema("score", is_published=False),
    _ColumnSchema("valence"),  # NRC-VAD
    _ColumnSchema("intensity", "polarity"),  # SenticNet's text files, with and without intensities
    _ColumnSchema(None, "polarity"),
)
_COLUMNS = {*_CONCEPT_COLUMNS, *(name for schema in _COLUMN_SCHEMAS for name in schema[:2] if name)}
#: AFINN has the first two columns, and VADER all four. NRC-VAD has four too, but its last two
#: have a different meaning.
_HEADERLESS_COLUMNS = "concept", "value", "deviation", "ratings"
_VADER_SCALE, _AFINN_SCALE = (-4.0, 4.0), (-5.0, 5.0)
_POLARITY_LABELS = "positive", "negative", "neutral", ""
#: The magnitude for a label without a value: the center of the middle intensity bin.
_DEFAULT_INTENSITY = 0.5
_TOTAL_KEYWORDS = {"total", "totals", "grand total", "subtotal", "sum", "合计", "总计"}


def read_lexicon_file(path: Path) -> LexiconFile:
    """Return one entry for each concept of the file at ``path``."""
    if path.suffix.lower() == ".py":
        return LexiconFile(_deduplicate(_read_senticnet_module(path), path, is_published=True))
    table, schema = _read_table(path)
    table = _drop_total_rows(table, schema, path)
    entries = _deduplicate(_parse_entries(table, schema, path), path, schema.is_published)
    if "ratings" in table and table["ratings"].str.startswith("[").all():
        return LexiconFile(entries, _VADER_SCALE)
    # Nothing but the filename distinguishes AFINN from other two-column files.
    is_afinn = "ratings" in table and path.name.lower().startswith("afinn")
    return LexiconFile(entries, _AFINN_SCALE if is_afinn else None)


def _read_senticnet_module(path: Path) -> list[Entry]:
    """Parse SenticNet's Python file as text, without executing it."""
    entries = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.startswith("senticnet["):
            try:
                (fields,) = senticnet.parse_polarities(line)
            except ValueError as error:
                raise DataError(
                    f"{path}, line {line_number}: not a valid SenticNet entry"
                ) from error
            entries.append(Entry(*fields, line_number))
    return entries


def _read_table(path: Path) -> tuple[pd.DataFrame, _ColumnSchema]:
    """Return the cells by line number, with the concept column named ``concept``."""
    is_workbook = path.suffix.lower() == ".xlsx"
    if is_workbook:
        raw_table = open_table(path, _COLUMNS, ReadOptions(drop_extra_cells=True))
    else:
        raw_table = read_delimited(path, _COLUMNS)
    for concept_column in filter(raw_table.header.__contains__, _CONCEPT_COLUMNS):
        for schema in _COLUMN_SCHEMAS:
            columns = [concept_column, *filter(None, schema[:2])]
            if {*columns} <= {*raw_table.header}:
                return raw_table.to_frame(columns).rename(
                    columns={concept_column: "concept"}
                ), schema
    if not is_workbook and not _is_header(raw_table.header):
        table = read_delimited_frame(path, _HEADERLESS_COLUMNS[:2], _HEADERLESS_COLUMNS)
        is_data = table["value"].ne("").cummax()
        if is_data.any() and not math.isnan(parse_number(table["value"][is_data].iloc[0])):
            if not is_data.all():
                logger.info(f"{path}: skipped {(~is_data).sum()} title row(s) without a value")
            return table[is_data], _ColumnSchema("value")
    raise DataError(
        f"the lexicon {path} needs the columns 'concept' and 'value'; "
        "a text file without a header needs a number in the second column of every row"
    )


def _is_header(cells: list[str]) -> bool:
    # "word" and "value" are also concepts, but then a number follows.
    return bool(_COLUMNS & {*cells}) and all(math.isnan(parse_number(cell)) for cell in cells)


def _drop_total_rows(table: pd.DataFrame, schema: _ColumnSchema, path: Path) -> pd.DataFrame:
    """Drop a spreadsheet's summary rows, but keep the concept "total"."""
    concepts = table["concept"].str.rstrip(":： ")
    is_total_keyword = concepts.str.lower().isin(_TOTAL_KEYWORDS)
    if not is_total_keyword.any():
        return table
    values = table[schema.value_column or schema.label_column].map(parse_number)
    is_sum = (values - values[~is_total_keyword].sum()).abs() < 1e-6
    # A concept is in lower case in published files; a footer can hold any aggregate.
    is_footer = is_total_keyword[::-1].cummin()[::-1] & ~concepts.str.islower()
    is_blank = table[schema.value_column or schema.label_column].eq("")
    total_lines = table.index[is_total_keyword & (is_sum | is_footer | is_blank)]
    for line in total_lines:
        logger.info(f"{path}, line {line}: skipped the summary row {concepts[line]!r}")
    return table.drop(total_lines)


def _parse_entries(table: pd.DataFrame, schema: _ColumnSchema, path: Path) -> list[Entry]:
    labels = (
        table[schema.label_column].str.lower().tolist()
        if schema.label_column
        else [""] * len(table)
    )
    for line, label in zip(table.index, labels, strict=True):
        if label not in _POLARITY_LABELS:
            raise DataError(
                f"{path}, line {line}: {schema.label_column} must be positive, negative or "
                "neutral, "
                f"not {label!r}; name a column of numbers 'value'"
            )
    if schema.value_column:
        values = parse_numbers(table, schema.value_column, path).tolist()
    else:
        values = [_DEFAULT_INTENSITY * bool(label) for label in labels]
    return list(map(Entry, table["concept"].tolist(), labels, values, table.index.tolist()))


def _deduplicate(entries: list[Entry], path: Path, is_published: bool) -> list[Entry]:
    """Return the last entry of each concept key.

    Conflicting values are logged if ``is_published``, and otherwise raise ``DataError``.
    """
    entries_by_key = defaultdict(list)
    for entry in entries:
        entries_by_key[compute_concept_key(entry.concept)].append(entry)
    entries_by_key.pop("", None)
    conflicts = [
        group
        for group in entries_by_key.values()
        if len(group) > 1 and len({(entry.label, entry.value) for entry in group}) > 1
    ]
    heading = f"{path} has {len(conflicts):,} duplicate concept(s) with different values"
    if conflicts and not is_published:
        details = (
            ", ".join(
                f"line {entry.line_number}: {entry.concept} = {entry.value:g}" for entry in group
            )
            for group in conflicts
        )
        raise DataError("\n  ".join([f"{heading}; keep one row for each:", *details]))
    if conflicts:
        concepts = ", ".join(group[0].concept for group in conflicts)
        logger.info(f"{heading}; the last value of each is used: {concepts}")
    # The last row takes precedence, as in the VADER and AFINN reference loaders.
    return [group[-1] for group in entries_by_key.values()]
