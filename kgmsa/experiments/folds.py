"""Divide a store's samples into cross-validation folds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from kgmsa.data import Store
from kgmsa.data.fold_store import NO_SPLIT, Fold
from kgmsa.datasets.table.labels import compute_strata, find_rarest_classes, get_required_classes
from kgmsa.datasets.table.splits import generate_splits, shuffle_groups
from kgmsa.errors import ConfigError, DataError
from kgmsa.experiments.sample_links import SampleLinks
from kgmsa.schema import FOLD, SPLITS
from kgmsa.utils.logging import logger

MAX_FOLD_COUNT = 100
#: Duplicate texts stay in one fold unless that raises the maximum relative error of the fold
#: sizes by more than this value.
_SIZE_TOLERANCE = 0.2
#: A name that is unchanged in a CSV cell, and therefore identifies a row of ``results.csv``.
_FOLD_NAME = re.compile(r"\w[\w .-]*")


def create_folds(store: Store, fold_count: int, validation_only: bool) -> list[Fold]:
    """Return each fold's splits, from the store's ``fold`` column or a stratified assignment.

    Args:
        store: The samples.
        fold_count: The number of folds.
        validation_only: If ``True``, the store's test split stays the test split, and none of its
            labels is read. Each fold of the other samples is then a validation split.
    """
    if type(fold_count) is not int or not 2 <= fold_count <= MAX_FOLD_COUNT:
        raise ConfigError(
            f"folds must be an integer from 2 to {MAX_FOLD_COUNT}, got {fold_count!r}"
        )
    samples = store.samples
    mask = (
        samples.splits != SPLITS.index("test") if validation_only else np.ones(len(samples), bool)
    )
    if unlabeled_count := np.isnan(_get_labels(store, mask)).any(axis=1).sum():
        hint = "" if validation_only else "; use --validation-only (validation_only=True)"
        raise DataError(
            f"cannot cross-validate: {unlabeled_count:,} sample(s) of {store.path} "
            f"have no label{hint}"
        )
    links = SampleLinks(store)
    assignment = np.full(len(samples), -1)
    if FOLD in samples.string_columns:
        assignment[mask], names = _read_fold_column(store, mask, fold_count)
    else:
        assignment[mask] = _generate_assignment(store, links, mask, fold_count)
        names = [str(number) for number in range(1, fold_count + 1)]
    for description in links.describe_overlaps(assignment):
        logger.warning(description)
    return [
        _create_fold(store, links, assignment, index, name, validation_only)
        for index, name in enumerate(names)
    ]


def _create_fold(
    store: Store,
    links: SampleLinks,
    assignment: np.ndarray,
    index: int,
    name: str,
    validation_only: bool,
) -> Fold:
    """Hold out fold ``index``. Only the labels of the training folds are read."""
    is_held_out = assignment == index
    is_training = (assignment >= 0) & ~is_held_out
    is_leaking = links.find_context_leaks(is_training, is_held_out)
    if is_leaking.any():
        logger.info(
            f"fold {name}: excluding {is_leaking.sum():,} training sample(s) "
            "whose context contains a held-out text"
        )
    splits = np.full(len(assignment), SPLITS.index("test"), np.uint8)
    splits[is_leaking] = NO_SPLIT
    is_training &= ~is_leaking
    if validation_only:
        splits[is_training], splits[is_held_out] = SPLITS.index("train"), SPLITS.index("valid")
    elif is_training.any():
        split_names, _ = generate_splits(
            links.ids[is_training],
            links.keys.select_rows(is_training),
            *_compute_strata_and_classes(store, is_training),
            split_count=2,
            seed=index,
        )
        splits[is_training] = [SPLITS.index(split) for split in split_names]
    for split in SPLITS[:2]:
        if SPLITS.index(split) not in splits:
            raise DataError(
                f"fold {name} has no {split} split: its {is_training.sum():,} training sample(s) "
                "are too few, or all share a group or an input; add samples or change folds"
            )
    return Fold(name, splits)


def _get_labels(store: Store, mask: np.ndarray) -> np.ndarray:
    """Return the labels of the samples in ``mask``, ``[N, classes]`` or ``[N, 1]``."""
    samples, rows = store.samples, np.flatnonzero(mask)
    return samples.labels[rows, :1] if samples.label_matrix is None else samples.label_matrix[rows]


def _compute_strata_and_classes(store: Store, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's stratum, and its index among the classes that a split requires."""
    labels = _get_labels(store, mask)
    if store.task.multilabel:
        strata = np.unique(find_rarest_classes(labels), return_inverse=True)[1]
        return strata, strata
    values = pd.Series(labels[:, 0])
    strata = compute_strata(values, store.task, "regression").factorize(sort=True)[0]
    return strata, get_required_classes(values, store.task)


def _read_fold_column(
    store: Store, mask: np.ndarray, fold_count: int
) -> tuple[np.ndarray, list[str]]:
    """Return each sample's fold index, and the names of the folds."""
    cells = pd.Series(store.samples.get_strings(FOLD), dtype=object)[mask]
    remedy = "preprocess into a new output directory with '--column fold=' to ignore the column"
    if empty_count := (cells == "").sum():
        raise DataError(
            f"{empty_count:,} sample(s) of {store.path} have an empty fold; fill it in, or {remedy}"
        )
    names = sorted(set(cells), key=lambda name: (len(name), name))
    if len(names) != fold_count:
        raise ConfigError(
            f"folds={fold_count}, but the fold column of {store.path} defines {len(names):,}; "
            f"use that number, or {remedy}"
        )
    indices = pd.Index(names, dtype=object).get_indexer(cells)
    if not all(map(_FOLD_NAME.fullmatch, names)):
        names = [str(number) for number in range(1, fold_count + 1)]
    return indices, names


def _generate_assignment(
    store: Store, links: SampleLinks, mask: np.ndarray, fold_count: int
) -> np.ndarray:
    """Assign folds with the coarsest grouping within ``_SIZE_TOLERANCE`` of the lowest error."""
    strata, _ = _compute_strata_and_classes(store, mask)
    results, group_count = [], 0
    for components in _generate_groupings(links, mask):
        groups = shuffle_groups(components, links.ids[mask], seed=0)
        if (group_count := groups.max() + 1) < fold_count:
            continue
        assignment = assign_groups(groups, strata, fold_count)
        size_error = abs(np.bincount(assignment) * fold_count / len(assignment) - 1).max()
        results.append((size_error, assignment))
        if size_error <= _SIZE_TOLERANCE:
            break
    if not results:
        raise DataError(
            f"folds={fold_count} exceeds the {group_count:,} group(s) of {store.path}; samples "
            "that share a group, a source video, a text or media stay in one fold"
        )
    max_error = min(error for error, _ in results) + _SIZE_TOLERANCE
    return next(assignment for error, assignment in results if error <= max_error)


def _generate_groupings(links: SampleLinks, mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield successively finer groupings. The first also links a context to the quoted sample."""
    keys = links.keys
    if len(links.context_turn_keys):
        with_contexts = replace(keys, texts=pd.concat([keys.texts, links.context_turn_keys]))
        yield next(with_contexts.select_rows(mask).generate_groupings())
    yield from keys.select_rows(mask).generate_groupings()


def assign_groups(groups: np.ndarray, strata: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each row's fold index, with the rows of a group in one fold.

    Groups are assigned greedily in descending order of size. Each goes to the fold that minimizes
    the chi-square distance of the stratum counts and fold sizes from a uniform distribution over
    the folds. Ties are broken by the lower group index and the lower fold index.
    """
    group_counts = np.zeros((groups.max() + 1, strata.max() + 2))
    np.add.at(group_counts, (groups, strata), 1)
    group_counts[:, -1] = np.bincount(groups)
    weighted_counts = group_counts / group_counts.sum(axis=0).clip(min=1)
    fold_counts = np.zeros((fold_count, group_counts.shape[1]))
    assignment = np.zeros(len(group_counts), np.int64)
    for group in np.argsort(-group_counts[:, -1], kind="stable"):
        # Rounding makes ties independent of the order of floating-point operations.
        assignment[group] = fold = (fold_counts @ weighted_counts[group]).round(9).argmin()
        fold_counts[fold] += group_counts[group]
    return assignment[groups]


def build_assignment_table(
    store: Store, folds: list[Fold], split: str, excluded_indices: Sequence[Sequence[int]]
) -> pd.DataFrame:
    """Return the ``id`` and ``fold`` of each sample in ``split`` of a fold, in pooling order.

    ``scored`` is false at each fold's ``excluded_indices``, which have no prediction.
    """
    ids = np.array(store.samples.ids.to_strings(), object)
    tables = []
    for fold, indices in zip(folds, excluded_indices, strict=True):
        table = pd.DataFrame({"id": ids[fold.splits == SPLITS.index(split)], "fold": fold.name})
        tables.append(table.assign(scored=~table.index.isin(indices)))
    return pd.concat(tables)
