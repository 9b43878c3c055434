"""Read a table's split column, and generate the missing splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from kgmsa.datasets.grouped_split import compute_group_sort_key
from kgmsa.datasets.stratified_split import get_target_fractions, split_groups
from kgmsa.datasets.table import labels
from kgmsa.datasets.table.legacy_split import make_legacy_splits
from kgmsa.datasets.table.row_keys import RowKeys
from kgmsa.datasets.table.rows import TableRows
from kgmsa.datasets.table.split_checks import (
    check_groups_disjoint,
    check_label_coverage,
    describe_overlaps,
    describe_sizes,
)
from kgmsa.errors import DataError
from kgmsa.schema import SPLIT_NAMES, SPLITS, Task

#: Duplicate texts stay in one split unless that adds this much to a split's fraction error.
_FRACTION_TOLERANCE = 0.02


def read_splits(cells: pd.Series) -> tuple[pd.Series, dict[int, str]]:
    """Return each row's split name, and an error message per invalid row."""
    splits = cells.map(lambda cell: SPLIT_NAMES.get(cell.lower(), ""))
    return splits, {
        row: f"the split must be train, valid or test, not {cell[:40]!r}"
        for row, cell in cells[splits == ""].items()
    }


class TableSplitter:
    """Divides a table's training rows into the splits that it lacks, and checks all splits.

    Args:
        rows: The table, in which the rows to divide have the split ``train``.
        task: The prediction task.
        values: Each row's regression target, class index or indicator tuple.
        task_choice: The setting ``reader.task``.
        split_names: ``train`` and the splits to generate; empty if there are none.
        seed: The seed of the split.
    """

    def __init__(
        self,
        rows: TableRows,
        task: Task,
        values: pd.Series,
        task_choice: labels.TaskChoice,
        split_names: Sequence[str],
        seed: int,
    ) -> None:
        self._rows, self._task, self._split_names, self._seed = rows, task, split_names, seed
        self._table, self._keys = rows.table.copy(), RowKeys.from_table(rows.table)
        self._group_column = rows.column_names["group"] if rows.has_values("group") else None
        self._mask = (self._table["split"] == "train").to_numpy() & bool(split_names)
        self._rows_to_split = pd.DataFrame({"label": values.reindex(self._table.index[self._mask])})
        strata = labels.compute_strata(self._rows_to_split["label"], task, task_choice)
        self._strata = strata.factorize(sort=True)[0]

    def mark_rows_to_split(self) -> pd.DataFrame:
        """Return the table with a placeholder as the split of each row to divide.

        Its digest identifies the input, so a change to the algorithm invalidates no store.
        """
        return self._replace_splits("/".join(self._split_names))

    def reproduce_legacy_splits(self) -> pd.DataFrame:
        """Return the table as version 0.4 split it."""
        if not self._split_names:
            return self._table
        table, split_count = self._table[self._mask], len(self._split_names)
        return self._replace_splits(
            make_legacy_splits(table, self._strata, split_count, self._seed)
        )

    def assign_splits(self) -> None:
        """Write the missing splits into the rows, and add notes on sizes and overlaps."""
        if self._split_names:
            if not self._mask.any():
                raise DataError(f"{self._rows.name} has no rows to split")
            splits, groups = generate_splits(
                self._table["id"][self._mask],
                self._keys.select_rows(self._mask),
                self._strata,
                labels.get_required_classes(self._rows_to_split["label"], self._task),
                len(self._split_names),
                self._seed,
            )
            self._rows_to_split = self._rows_to_split.assign(split=splits, group=groups)
            self._rows.table = self._table = self._replace_splits(splits)
            column = self._group_column
            self._rows.notes.append(
                f"split into {describe_sizes(splits, self._split_names)} with "
                f"reader.split_seed={self._seed}, in {groups.max() + 1:,} groups by "
                f"{f'the column {column!r} and ' if column else ''}duplicate texts and files"
            )
        self._rows.notes += describe_overlaps(self._keys, self._table["split"], self._group_column)

    def check_splits(self, user_columns: Mapping[str, object]) -> None:
        """Raise ``DataError`` if an explicit group spans splits, or a new split lacks labels."""
        # A column such as speaker may span the splits of a published corpus.
        if self._group_column and (user_columns.get("group") or self._group_column == "group"):
            check_groups_disjoint(self._keys, self._table["split"], self._group_column)
        if self._split_names:
            check_label_coverage(
                self._rows_to_split,
                self._task,
                self._split_names,
                self._group_column,
                self._rows.has_values("context"),
            )

    def _replace_splits(self, splits: str | np.ndarray) -> pd.DataFrame:
        column = self._table["split"].to_numpy(object, copy=True)
        column[self._mask] = np.asarray(splits).tolist()
        return self._table.assign(split=column)


def generate_splits(
    ids: pd.Series,
    keys: RowKeys,
    strata: np.ndarray,
    classes: np.ndarray,
    split_count: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's split name and group index.

    Uses the first grouping of ``keys`` that has every class in every split, and whose split
    fractions deviate from their targets by at most ``_FRACTION_TOLERANCE`` more than the best.
    """
    results = []
    for components in keys.generate_groupings():
        groups = shuffle_groups(components, ids, seed)
        splits = split_groups(groups, strata, classes, split_count)
        fractions = np.bincount(splits, minlength=split_count) / len(splits)
        deviation = abs(fractions - get_target_fractions(split_count)).max()
        if len(np.unique(classes * split_count + splits)) < len(np.unique(classes)) * split_count:
            deviation = np.inf
        results.append((deviation, splits, groups))
        if deviation <= _FRACTION_TOLERANCE:
            break
    max_deviation = min(result[0] for result in results) + _FRACTION_TOLERANCE
    acceptable = [result for result in results if result[0] <= max_deviation]
    # If none has every class, the finest grouping is the one to report.
    _, splits, groups = acceptable[-1 if np.isinf(max_deviation) else 0]
    return np.take(SPLITS, splits), groups


def shuffle_groups(components: np.ndarray, ids: pd.Series, seed: int) -> np.ndarray:
    """Renumber components in the order of a hash of the seed and their smallest id."""
    members = defaultdict(list)
    for component, row_id in zip(components.tolist(), ids.tolist(), strict=True):
        members[component].append(row_id)
    order = sorted(members, key=lambda component: compute_group_sort_key(members[component], seed))
    indices = np.zeros(components.max() + 1, np.int64)
    indices[order] = np.arange(len(order))
    return indices[components]
