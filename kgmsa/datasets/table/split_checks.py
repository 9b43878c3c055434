"""Check and describe a table's splits."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kgmsa.datasets.raw_files import format_list
from kgmsa.datasets.table.row_keys import RowKeys
from kgmsa.errors import DataError
from kgmsa.schema import SPLITS, Task


def describe_sizes(splits: np.ndarray, split_names: Sequence[str]) -> str:
    """Return each split's row count and percentage."""
    counts = {name: np.count_nonzero(splits == name) for name in split_names}
    return " / ".join(
        f"{count:,} {name} ({count / len(splits):.1%})" for name, count in counts.items()
    )


def check_label_coverage(
    rows: pd.DataFrame,
    task: Task,
    split_names: Sequence[str],
    group_column: str | None,
    has_context: bool,
) -> None:
    """Raise ``DataError`` unless each split has every class, or two distinct regression labels.

    Args:
        rows: The ``label``, ``split`` and ``group`` index of each row that was split.
        task: The prediction task.
        split_names: The splits that the rows were divided into.
        group_column: The name of the table's group column, if it has one.
        has_context: Whether any row has a context.
    """
    if task.multilabel:
        if not (empty_splits := [name for name in split_names if name not in {*rows["split"]}]):
            return
        problem = f"the {empty_splits[0]} split would be empty"
    elif task.is_regression:
        distinct_label_counts = (
            rows.groupby("split")["label"].nunique().reindex(split_names, fill_value=0)
        )
        if distinct_label_counts.min() >= 2:
            return
        problem = (
            f"the {distinct_label_counts.idxmin()} split would have fewer than 2 distinct label "
            "values, from "
            f"{len(rows):,} row(s) in {rows['group'].nunique():,} group(s)"
        )
    else:
        counts = rows.groupby("label").agg(
            rows=("split", "size"), splits=("split", "nunique"), groups=("group", "nunique")
        )
        if len(counts) < 2:  # reader.classes may name classes that no row has
            counts = counts.reindex(range(len(task.classes)), fill_value=0)
        too_rare = counts[counts["groups"] < len(split_names)]
        failed = too_rare if len(too_rare) else counts[counts["splits"] < len(split_names)]
        if failed.empty:
            return
        problem = "not every split can have the class " + format_list(
            [
                f"{task.classes[int(label)]!r} ({row_count:,} row(s) in {group_count:,} group(s))"
                for label, row_count, _, group_count in failed.itertuples()
            ]
        )
    shared_keys = f"the column {group_column!r} or a file" if group_column else "a text or a file"
    if has_context and not group_column:
        shared_keys += ", including a text that a context quotes"
    raise DataError(
        f"cannot split into {', '.join(split_names)}: {problem}. A group is the rows that share "
        f"{shared_keys}. Add rows, merge or remove rare labels, or add a split column with "
        "train and valid rows"
        + (", or ignore the group column with --column group=" if group_column else "")
    )


def check_groups_disjoint(keys: RowKeys, splits: pd.Series, group_column: str) -> None:
    """Raise ``DataError`` if a group has rows in more than one split."""
    split_counts = splits.iloc[keys.groups.index].groupby(keys.groups.to_numpy()).nunique()
    if spanning := [repr(group[:40]) for group in split_counts.index[split_counts > 1]]:
        raise DataError(
            f"{len(spanning):,} value(s) of the group column {group_column!r} occur in more than "
            f"one split: {format_list(spanning)}. Correct the split column, or ignore one of the "
            "two with --column split= or --column group="
        )


def describe_overlaps(keys: RowKeys, splits: pd.Series, group_column: str | None) -> list[str]:
    """Return notes on held-out rows that share a text, file or group with an earlier split."""
    notes = []
    for name, row_keys in ("text", keys.texts), ("file", keys.files), (group_column, keys.groups):
        row_splits, codes = splits.to_numpy()[row_keys.index], row_keys.factorize()[0]
        masks = {split: row_splits == split for split in SPLITS}
        counts = []
        for later, earlier in ("valid", "train"), ("test", "train"), ("test", "valid"):
            is_shared = masks[later] & np.isin(codes, codes[masks[earlier]])
            if count := row_keys.index[is_shared].nunique():
                counts.append(f"{count:,} {later} row(s) with {earlier}")
        if counts:
            notes.append(f"splits overlap by {name}: {', '.join(counts)}")
    return notes
