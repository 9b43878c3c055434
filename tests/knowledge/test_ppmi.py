import math

import numpy as np
import pytest

from kgmsa.knowledge import ppmi, walk_counts


@pytest.mark.parametrize("seed", range(5))
def test_ppmi_equals_the_definition(seed):
    counts = np.random.default_rng(seed).integers(0, 4, (6, 3)) * 1.0
    counts[0] = 0
    expected = np.zeros_like(counts)
    for (word, attribute), count in np.ndenumerate(counts):
        if count:
            count_if_independent = counts[word].sum() * counts[:, attribute].sum() / counts.sum()
            expected[word, attribute] = max(math.log(count / count_if_independent), 0)
    np.testing.assert_allclose(ppmi(counts), expected, atol=1e-12)


@pytest.mark.parametrize("walk_length", [1, 3])
def test_expected_counts_match_sampled_walks(walk_length):
    rng = np.random.default_rng(0)
    counts = np.array([[9.0, 1, 0], [0, 4, 4], [1, 0, 7], [2, 2, 2]])

    def sample_next_nodes(rows):
        return (rng.random(len(rows))[:, None] * rows.sum(1, keepdims=True) > rows.cumsum(1)).sum(1)

    start = word = sample_next_nodes(np.tile(counts.sum(axis=1), (200_000, 1)))
    visits = np.zeros_like(counts)
    for _ in range(0, walk_length, 2):
        attribute = sample_next_nodes(counts[word])
        np.add.at(visits, (start, attribute), 1)
        word = sample_next_nodes(counts.T[attribute])
    expected = walk_counts(counts, walk_length)
    np.testing.assert_allclose(visits / visits.sum(), expected / counts.sum(), atol=0.003)


def test_smoothing_shrinks_only_rare_words():
    counts = np.array([[1.0, 0], [1000, 0], [0, 9000]])
    unsmoothed, smoothed = ppmi(counts)[:, 0], ppmi(counts, smoothing=20)[:, 0]
    assert unsmoothed[0] == pytest.approx(unsmoothed[1])
    assert smoothed[0] < 0.2 * unsmoothed[0] and smoothed[1] > 0.98 * unsmoothed[1]


def test_zero_counts_have_zero_ppmi():
    assert not ppmi(walk_counts(np.zeros((2, 3)), 3), smoothing=20).any()
