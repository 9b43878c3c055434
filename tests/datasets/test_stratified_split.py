from itertools import product

import numpy as np
import pytest

from kgmsa.datasets.stratified_split import split_groups


def has_every_class(splits, classes, split_count):
    return len(set(zip(splits, classes, strict=True))) == split_count * len(set(classes))


def factorize_values(values):
    return np.unique(values, return_inverse=True)[1]


@pytest.mark.parametrize("seed", range(60))
def test_every_class_is_in_every_split_whenever_possible(seed):
    rng = np.random.default_rng(seed)
    row_count, split_count = rng.integers(8, 30), 2 + seed % 2
    groups, classes = (factorize_values(rng.integers(count, size=row_count)) for count in (6, 4))
    is_possible = any(
        has_every_class(np.take(assignment, groups), classes, split_count)
        for assignment in product(range(split_count), repeat=groups.max() + 1)
    )
    splits = split_groups(groups, classes, classes, split_count)
    assert has_every_class(splits, classes, split_count) == is_possible
    assert len(set(zip(groups, splits, strict=True))) == groups.max() + 1


@pytest.mark.parametrize("seed", range(40))
def test_fractions_hold_for_skewed_groups_and_classes(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, rng.integers(2, 20), size=300)
    sizes[rng.choice(300, seed % 4, replace=False)] = rng.uniform(0.1, 0.4) * sizes.sum()
    groups = np.repeat(np.arange(300), sizes)
    classes = rng.choice(4, len(groups), p=rng.dirichlet([2] * 4) * 0.8 + 0.05)
    if seed % 3 == 0:  # one class per group
        classes = classes[np.cumsum(sizes) - 1][groups]
    splits = split_groups(groups, classes, classes, 3)
    assert has_every_class(splits, classes, 3)
    assert len(set(zip(groups, splits, strict=True))) == 300
    assert np.bincount(splits) / len(splits) == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    if seed % 3:
        for index in range(4):
            fractions = np.bincount(splits[classes == index]) / np.sum(classes == index)
            assert fractions == pytest.approx([0.8, 0.1, 0.1], abs=0.04)


def test_large_group_is_replaced_by_small_ones():
    groups = np.concatenate([np.zeros(190, int), np.arange(1, 811)])
    classes = np.arange(1000) % 2
    assert np.bincount(split_groups(groups, classes, classes, 3)).tolist() == [800, 100, 100]
