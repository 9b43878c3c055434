"""Pad batches to a static shape, as a CUDA graph requires."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kgmsa.data.ragged import Ragged

# A table's capacity is the mean row count of a batch plus this many standard deviations.
_STD_MARGIN = 4


@dataclass(frozen=True)
class Padding:
    """Appends one padding sample per real sample, so that each table has a fixed row count.

    Args:
        batch_size: The batch size, excluding padding samples.
        row_counts: The row count of each table, including padding samples.
        max_lengths: An upper bound on the row count of a real or padding sample, by table.
    """

    batch_size: int
    row_counts: Mapping[str, int]
    max_lengths: Mapping[str, int]

    @classmethod
    def fit(cls, sizes: Mapping[str, np.ndarray], batch_size: int) -> Self:
        """Compute the capacity for random batches from each table's per-sample row counts."""

        def compute_capacity(row_counts: np.ndarray) -> int:
            mean_upper_bound = row_counts.mean() + _STD_MARGIN * row_counts.std() / math.sqrt(
                batch_size
            )
            return math.ceil(batch_size * min(mean_upper_bound, row_counts.max())) + batch_size

        capacities = {name: compute_capacity(row_counts) for name, row_counts in sizes.items()}
        return cls(
            batch_size,
            capacities,
            {name: int(row_counts.max()) + 1 for name, row_counts in sizes.items()},
        )

    def pad_tables(self, tables: Mapping[str, Ragged]) -> dict[str, Ragged] | None:
        """Return ``tables`` with all-zero padding samples, or ``None`` if they do not fit."""
        padded_tables = dict(tables)
        for name, row_count in self.row_counts.items():
            table = tables[name]
            padding_row_count = row_count - table.offsets[-1]
            # Each padding sample needs a node of every type as the endpoint of its edges.
            if len(table) != self.batch_size or padding_row_count < self.batch_size:
                return None
            end_offsets = (
                table.offsets[-1]
                + np.arange(1, self.batch_size + 1) * padding_row_count // self.batch_size
            )
            columns = {
                key: np.concatenate(
                    [column, np.zeros((padding_row_count, *column.shape[1:]), column.dtype)]
                )
                for key, column in table.columns.items()
            }
            padded_tables[name] = Ragged(np.concatenate([table.offsets, end_offsets]), columns)
        return padded_tables
