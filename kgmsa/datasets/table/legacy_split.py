"""Reproduce the split of version 0.4, to recognize the stores that it wrote."""

from collections.abc import Hashable
from pathlib import Path

import numpy as np
import pandas as pd

from kgmsa.datasets.grouped_split import (
    compute_group_sort_key,
    compute_legacy_text_key,
    group_duplicates,
)
from kgmsa.datasets.stratified_split import assign_greedily
from kgmsa.datasets.table.columns import FILE_COLUMNS
from kgmsa.schema import SPLITS
from kgmsa.utils.io import hash_file


def make_legacy_splits(
    table: pd.DataFrame, strata: np.ndarray, split_count: int, seed: int
) -> np.ndarray:
    """Return each row's split name."""
    id_groups = group_duplicates(
        {row["id"]: _compute_duplicate_keys(row) for row in table.to_dict("records")}
    )
    id_groups.sort(key=lambda ids: compute_group_sort_key(ids, seed))
    group_by_id = {row_id: group for group, ids in enumerate(id_groups) for row_id in ids}
    groups = table["id"].map(group_by_id).to_numpy(np.int64)
    return np.take(SPLITS, assign_greedily(groups, strata, split_count)[groups])


def _compute_duplicate_keys(row: dict[str, str]) -> list[Hashable]:
    keys = [
        ("group", row.get("group", "").casefold()),
        ("text", compute_legacy_text_key(row.get("text", ""))),
    ]
    paths = (row[column] for column in FILE_COLUMNS if isinstance(row.get(column), str))
    keys += [("file", hash_file(Path(path))) for path in paths if path]
    return [key for key in keys if key[1]]
