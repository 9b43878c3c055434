"""Positive pointwise mutual information between words and attributes (MMKT eq. 9-10)."""

import numpy as np


def walk_counts(counts: np.ndarray, walk_length: int) -> np.ndarray:
    """Compute the expected number of visits to each attribute by random walks from each word.

    Walks start at words in proportion to their counts. The graph is bipartite, so attributes are
    reached at odd steps only.

    Args:
        counts: Co-occurrence counts, ``[words, attributes]``.
        walk_length: The number of steps.

    Returns:
        The expected counts, ``[words, attributes]``, with the same sum as ``counts``.
    """
    attribute_to_attribute = _normalize_rows(counts.T) @ _normalize_rows(counts)
    visits = [counts.astype(np.float64)]
    for _ in range(3, walk_length + 1, 2):
        visits.append(visits[-1] @ attribute_to_attribute)
    return np.mean(visits, axis=0)


def ppmi(counts: np.ndarray, smoothing: float = 0.0) -> np.ndarray:
    """Compute ``max(log(P(attribute | word) / P(attribute)), 0)``.

    Args:
        counts: Co-occurrence counts, ``[words, attributes]``.
        smoothing: The pseudo-count added to each word, distributed as ``P(attribute)``.

    Returns:
        The positive pointwise mutual information, ``[words, attributes]``.
    """
    marginal = _normalize_rows(counts.sum(axis=0, keepdims=True))
    conditional = _normalize_rows(counts + smoothing * marginal)
    ratio = np.divide(conditional, marginal, out=np.ones_like(conditional), where=marginal > 0)
    return np.log(np.maximum(ratio, 1))


def _normalize_rows(matrix: np.ndarray) -> np.ndarray:
    row_sums = matrix.sum(axis=1, keepdims=True)
    return matrix / np.where(row_sums > 0, row_sums, 1)
