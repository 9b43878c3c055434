"""A stratified 8:1:1 or 9:1 split that keeps groups whole and has every class in every split.

Rows are passed as arrays of indices. Split 0 is the training split.

scikit-learn's ``StratifiedGroupKFold`` is not used: its folds may lack a class, are far from equal
if a few groups are large, and take half a millisecond per group.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import optimize, sparse

from kgmsa.datasets.grouped_split import HELD_OUT_FRACTION

#: In a balanced split, a count deviates from its target by at most max(1, _TOLERANCE * its total).
_TOLERANCE = 0.01
#: The cost of a deviation in a split's size, relative to those in its strata.
_SIZE_WEIGHT = 4
_MAX_SWAPS, _MAX_SWAP_CANDIDATES = 200, 128
_GROUPS_PER_COLUMN, _SOLVER_TIMEOUT_SECONDS = 12, 60


def split_groups(
    groups: np.ndarray, strata: np.ndarray, classes: np.ndarray, split_count: int
) -> np.ndarray:
    """Return each row's split index, with the rows of a group in one split.

    Every split has every class, and training has every stratum, if the groups allow it. The
    caller must check the result for that.

    Args:
        groups: Each row's group index. Lower indices are held out first.
        strata: Each row's stratum index. Each stratum is divided in the target fractions.
        classes: Each row's class index.
        split_count: 2 or 3.
    """
    problem = _SplitProblem(groups, strata, classes, split_count)
    results = []
    # A swap cannot replace a large group by many small ones, so retry with large ones in training.
    for max_group_size in math.inf, HELD_OUT_FRACTION / 2 * len(groups):
        initial = assign_greedily(groups, strata, split_count, max_group_size)
        assignment = problem.cover_classes(initial)
        if assignment is None:
            if np.array_equal(strata, classes):
                return initial[groups]
            # With few groups, training cannot keep every score bin.
            return split_groups(groups, classes, classes, split_count)
        results.append(problem.balance(assignment))
        if problem.is_balanced(problem.count_rows(results[-1])):
            return results[-1][groups]
    return min(results, key=problem.compute_cost)[groups]


def assign_greedily(
    groups: np.ndarray, strata: np.ndarray, split_count: int, max_group_size: float = math.inf
) -> np.ndarray:
    """Return each group's split index. Training keeps a row of every stratum.

    Version 0.4 used only this greedy assignment; its stores are recognized by recomputing it.
    """
    sizes, totals = np.bincount(groups).tolist(), np.bincount(strata)
    group_counts: list[dict[int, int]] = [{} for _ in sizes]
    for group, stratum in zip(groups.tolist(), strata.tolist(), strict=True):
        group_counts[group][stratum] = group_counts[group].get(stratum, 0) + 1
    targets, training_counts = (HELD_OUT_FRACTION * totals).tolist(), totals.tolist()

    def can_hold_out(group: int) -> bool:
        return all(size < training_counts[stratum] for stratum, size in group_counts[group].items())

    def hold_out(group: int, split: int) -> None:
        assignment[group] = split
        for stratum, size in group_counts[group].items():
            training_counts[stratum] -= size
            split_counts[stratum] += size

    assignment = np.zeros(len(sizes), np.int64)
    for split in range(1, split_count):
        split_counts, available = [0] * len(targets), np.flatnonzero(assignment == 0).tolist()
        for group in available:
            # The decrease in the sum of squared deviations from the targets.
            gain = sum(
                size * (2 * (targets[stratum] - split_counts[stratum]) - size)
                for stratum, size in group_counts[group].items()
            )
            if gain > 0 and sizes[group] <= max_group_size and can_hold_out(group):
                hold_out(group, split)
        if not any(split_counts) and (eligible := list(filter(can_hold_out, available))):
            hold_out(min(eligible, key=sizes.__getitem__), split)
    return assignment


def get_target_fractions(split_count: int) -> np.ndarray:
    """Return each split's target fraction of the rows."""
    return np.array(
        [1 - HELD_OUT_FRACTION * (split_count - 1), *[HELD_OUT_FRACTION] * (split_count - 1)]
    )


class _SplitProblem:
    """Row counts by group, with a column for the size, one per stratum and one per class.

    An assignment is each group's split index. Its cost is the chi-square distance of the sizes and
    the strata from their targets.
    """

    def __init__(
        self, groups: np.ndarray, strata: np.ndarray, classes: np.ndarray, split_count: int
    ) -> None:
        first_class_column = 2 + strata.max()
        columns = np.concatenate([np.zeros_like(strata), 1 + strata, first_class_column + classes])
        self._counts = sparse.csr_array((np.ones(len(columns)), (np.tile(groups, 3), columns)))
        self._sizes, self._splits = np.bincount(groups), range(split_count)
        self._groups_by_size = np.argsort(self._sizes, kind="stable")
        self._totals = self._counts.sum(axis=0)
        self._targets = np.outer(get_target_fractions(split_count), self._totals)
        self._weights = 1 / self._totals.clip(min=1)
        self._weights[0] *= _SIZE_WEIGHT
        self._weights[first_class_column:] = 0
        self._required = np.tile(self._totals > 0, (split_count, 1))
        self._required[1:, 1:first_class_column] = False

    def count_rows(self, assignment: np.ndarray) -> np.ndarray:
        """Return the row counts ``[splits, columns]`` of ``assignment``."""
        return np.equal.outer(self._splits, assignment).astype(float) @ self._counts

    def compute_cost(self, assignment: np.ndarray) -> float:
        deviations = self.count_rows(assignment) - self._targets
        return round(float((deviations**2 * self._weights).sum()), 6)

    def is_balanced(self, counts: np.ndarray) -> bool:
        """Return whether the held-out splits' counts are within the tolerance of their targets."""
        is_close = abs(counts - self._targets)[1:] <= (_TOLERANCE * self._totals).clip(min=1)
        return bool(is_close[:, self._weights > 0].all())

    def cover_classes(self, assignment: np.ndarray) -> np.ndarray | None:
        """Reassign groups so that each required count is positive; ``None`` if that fails."""
        is_missing = self._required & (self.count_rows(assignment) == 0)
        if not is_missing.any():
            return assignment
        # A few small groups per missing column usually suffice, and are much faster to solve for.
        presence = self._counts[self._groups_by_size][:, is_missing.any(axis=0)].T.tolil().rows
        size_ranks = np.unique([rank for ranks in presence for rank in ranks[:_GROUPS_PER_COLUMN]])
        solution = self._solve_coverage(assignment, self._groups_by_size[size_ranks])
        if solution is None:
            return self._solve_coverage(assignment, self._select_distinct_groups())
        return solution

    def balance(self, assignment: np.ndarray) -> np.ndarray:
        """Swap or move groups while that lowers the cost and keeps the required counts positive."""
        assignment, groups_by_size = assignment.copy(), self._groups_by_size
        for _ in range(_MAX_SWAPS):
            if self.is_balanced(counts := self.count_rows(assignment)):
                break
            candidates = [
                _subsample(groups_by_size[assignment[groups_by_size] == split])
                for split in self._splits
            ]
            cost_delta, moves = min(
                self._find_best_swap(counts, candidates, *pair)
                for pair in combinations(self._splits, 2)
            )
            if cost_delta >= 0:
                break
            for group, split in moves:
                assignment[group] = split
        return assignment

    def _solve_coverage(self, assignment: np.ndarray, movable: np.ndarray) -> np.ndarray | None:
        is_current = np.equal.outer(self._splits, assignment[movable])
        new_assignment = assignment.copy()
        new_assignment[movable] = -1
        min_counts = self._required & (self.count_rows(new_assignment) == 0)
        # One binary variable per split and movable group. Ties go to the lower group index.
        costs = ~is_current * (self._sizes[movable] + movable / len(assignment))
        presence = sparse.block_diag([self._counts[movable].sign().T] * len(self._splits))
        membership = sparse.hstack([sparse.eye_array(len(movable))] * len(self._splits))
        solution = optimize.milp(
            costs.ravel(),
            integrality=1,
            bounds=(0, 1),
            constraints=[
                optimize.LinearConstraint(presence, lb=min_counts.ravel()),
                optimize.LinearConstraint(membership, lb=1, ub=1),
            ],
            options={"time_limit": _SOLVER_TIMEOUT_SECONDS},
        ).x
        if solution is None:
            return None
        new_assignment[movable] = solution.reshape(is_current.shape).argmax(axis=0)
        return new_assignment

    def _select_distinct_groups(self) -> np.ndarray:
        """Return the ``split_count`` smallest groups for each distinct set of nonzero columns."""
        column_lists = np.split(self._counts.indices, self._counts.indptr[1:-1])
        groups_by_columns: dict[bytes, list[int]] = {}
        for group in self._groups_by_size.tolist():
            groups_by_columns.setdefault(column_lists[group].tobytes(), []).append(group)
        return np.concatenate(
            [groups[: len(self._splits)] for groups in groups_by_columns.values()]
        )

    def _find_best_swap(
        self, counts: np.ndarray, candidates: Sequence[np.ndarray], first: int, second: int
    ) -> tuple[float, list[tuple[int, int]]]:
        """Return the lowest change in cost between two splits, and its (group, new split) pairs."""
        blocks = [self._counts[candidates[split]] for split in (first, second)]
        columns = np.union1d(blocks[0].indices, blocks[1].indices)
        # Pad each block with an empty group, so that a one-way move is a swap with that row.
        outgoing, incoming = (
            np.pad(block[:, columns].toarray(), ((0, 1), (0, 0))) for block in blocks
        )
        weights, deviations = self._weights[columns], (counts - self._targets)[:, columns]
        gradient = deviations[first] - deviations[second]
        cost_deltas = 2 * (
            ((outgoing * (outgoing - gradient)) @ weights)[:, None]
            + (incoming * (incoming + gradient)) @ weights
            - 2 * (outgoing * weights) @ incoming.T
        )

        def count_emptied(split: int, removed: np.ndarray, added: np.ndarray) -> np.ndarray:
            is_last = self._required[split, columns] & (removed == counts[split, columns])
            return is_last.astype(float) @ (added == 0).T

        emptied = count_emptied(first, outgoing, incoming)
        emptied += count_emptied(second, incoming, outgoing).T
        # Rounding makes ties independent of the order of floating-point operations.
        cost_deltas = np.where(emptied > 0, np.inf, cost_deltas.round(6))
        row, column = divmod(int(cost_deltas.argmin()), cost_deltas.shape[1])
        moves = [(group, second) for group in candidates[first][row : row + 1]]
        moves += [(group, first) for group in candidates[second][column : column + 1]]
        return cost_deltas[row, column], moves


def _subsample(groups: np.ndarray) -> np.ndarray:
    count = min(len(groups), _MAX_SWAP_CANDIDATES)
    return groups[np.linspace(0, len(groups) - 1, count).round().astype(int)]
