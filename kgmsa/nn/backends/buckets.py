"""Group samples by length, and pad each group's nodes into rows, on the host."""

from collections.abc import Iterator

import numpy as np

from kgmsa.nn.layout import Layout


def round_up(sizes: np.ndarray, step: int) -> np.ndarray:
    """Round up to multiples of ``step``."""
    return sizes + -sizes % step


def sort_by_length(lengths: np.ndarray) -> np.ndarray:
    """Return the indices of the nonzero ``lengths``, stably sorted from longest to shortest."""
    return np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]


def bucket_by_length(
    query_lengths: np.ndarray, key_lengths: np.ndarray, max_padding: int, max_pairs: float = np.inf
) -> Iterator[np.ndarray]:
    """Yield the sample indices of each length bucket, skipping samples without query-key pairs.

    A bucket has at most ``max_padding`` padding pairs and ``max_pairs`` in all, or one sample.
    """
    pairs = query_lengths * key_lengths
    samples = sort_by_length(pairs)
    while len(samples):
        total_pairs = np.maximum.accumulate(query_lengths[samples])
        total_pairs = total_pairs * np.maximum.accumulate(key_lengths[samples])
        total_pairs *= np.arange(1, len(samples) + 1)
        padding = total_pairs - pairs[samples].cumsum()
        is_within_limits = (padding <= max_padding) & (total_pairs <= max_pairs)
        count = max(np.count_nonzero(is_within_limits), 1)
        yield np.sort(samples[:count])
        samples = samples[count:]


def pad_node_indices(
    layout: Layout, group: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return node indices ``[samples, length]``, padded by repetition, and their validity mask."""
    sizes, positions = layout.sizes[group, None], np.arange(length)
    return layout.order[layout.starts[group, None] + positions % sizes], positions < sizes
