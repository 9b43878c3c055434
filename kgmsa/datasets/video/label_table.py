"""MMSA's ``label.csv`` or ``meta.csv``: transcripts, labels and splits."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from kgmsa.datasets.video.conventions import LABEL_SUFFIXES, format_clip_id
from kgmsa.errors import DataError
from kgmsa.schema import SPLIT_NAMES, Record
from kgmsa.utils.tables import parse_numbers, read_delimited_frame

_UNIMODAL_COLUMNS = {
    modality: f"label{suffix}".lower() for modality, suffix in LABEL_SUFFIXES.items()
}
_FIRST_COLUMNS = ("video_id", "clip_id", "text", "label")
_DEFAULT_ORDER = (*_FIRST_COLUMNS, *_UNIMODAL_COLUMNS.values(), "annotation", "mode")
_MOSEI_ORDER = (*_FIRST_COLUMNS, "annotation", "mode", *_UNIMODAL_COLUMNS.values())


def read_label_table(path: Path) -> Iterator[Record]:
    """Yield text-only clips. An empty or NaN label leaves a clip unlabelled."""
    table = _read_validated_table(path)
    labels = _parse_label_column(table, "label", path)
    labels_by_modality = {
        modality: _parse_label_column(table, column, path)
        for modality, column in _UNIMODAL_COLUMNS.items()
    }
    columns = table[["video_id", "clip_id", "text", "mode"]]
    for line_number, video_id, clip_number, text, mode in columns.itertuples():
        unimodal_labels = {
            modality: values[line_number]
            for modality, values in labels_by_modality.items()
            if line_number in values
        }
        split = SPLIT_NAMES[mode.lower()]
        # If clip_id was saved as a float column, its values end in ".0".
        sample_id = format_clip_id(video_id, clip_number.removesuffix(".0"))
        yield Record(
            sample_id, text, split, labels.get(line_number), unimodal_labels=unimodal_labels
        )


def _read_validated_table(path: Path) -> pd.DataFrame:
    table = read_delimited_frame(path, (*_FIRST_COLUMNS, "mode"), headerless_columns=_DEFAULT_ORDER)
    # Without a header, only the index of the split column distinguishes the two column orders.
    if tuple(table.columns) == _DEFAULT_ORDER and _is_split(table.iloc[:, 5]).any():
        table.columns = _MOSEI_ORDER
    for line_number, mode in table["mode"][~_is_split(table["mode"])].items():
        raise DataError(
            f"{path}, line {line_number}: mode must be train, valid or test, not {mode!r}"
        )
    for column in "video_id", "clip_id":
        # A spreadsheet parses an id that starts with "-" as a formula.
        for line_number, cell in table[column][table[column].isin(["", "#NAME?"])].items():
            raise DataError(f"{path}, line {line_number}: invalid {column} {cell!r}")
    return table


def _is_split(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(SPLIT_NAMES)


def _parse_label_column(table: pd.DataFrame, column: str, path: Path) -> dict[int, float]:
    """Map the line number of each non-empty cell of ``column`` to its value."""
    if column not in table:
        return {}
    non_empty_rows = table[~table[column].str.lower().isin(["", "nan"])]
    return dict(
        zip(non_empty_rows.index, parse_numbers(non_empty_rows, column, path).tolist(), strict=True)
    )
