"""Detect label leakage through the presence or absence of a modality."""

import numpy as np

from kgmsa.data.samples import Samples
from kgmsa.schema import Task

_MAX_P_VALUE = 1e-3
#: The minimum total variation distance between the labels with and without the modality.
_MIN_EFFECT_SIZE = 0.15


def detect_presence_leakage(samples: Samples, task: Task, modality: str) -> str | None:
    """Return a message if the presence of ``modality`` predicts the training labels."""
    rows = samples.get_split_indices("train")
    labels = samples.get_labels(rows)
    label_columns = labels if task.multilabel else labels[:, None]
    is_labeled = ~np.isnan(label_columns[:, 0])
    rows, label_columns = rows[is_labeled], label_columns[is_labeled]
    is_present = samples.sequences[modality].sizes[rows] > 0
    if is_present.all() or not is_present.any():
        return None
    if task.is_regression:
        label_columns = _assign_terciles(label_columns)
    max_p_value = _MAX_P_VALUE / label_columns.shape[1]  # Bonferroni's correction
    if not any(_are_dependent(is_present, column, max_p_value) for column in label_columns.T):
        return None
    return (
        f"{is_present.sum():,} of {len(rows):,} training samples have {modality}, "
        "and its presence predicts the label"
    )


def _assign_terciles(labels: np.ndarray) -> np.ndarray:
    """Bin by mean rank: with many ties, quantiles coincide and would give a single bin."""
    ordered = np.sort(labels, axis=None)
    mean_ranks = (ordered.searchsorted(labels) + ordered.searchsorted(labels, side="right")) / 2
    return np.digitize(mean_ranks / ordered.size, [1 / 3, 2 / 3])


def _are_dependent(is_present: np.ndarray, labels: np.ndarray, max_p_value: float) -> bool:
    from scipy.stats import chi2_contingency  # slow to import, and rarely needed

    label_indices = np.unique(labels, return_inverse=True)[1]
    counts = np.array(
        [np.bincount(label_indices, weights=mask) for mask in (is_present, ~is_present)]
    )
    distributions = counts / counts.sum(axis=1, keepdims=True)
    effect_size = np.abs(distributions[0] - distributions[1]).sum() / 2
    return (
        effect_size >= _MIN_EFFECT_SIZE
        and chi2_contingency(counts, correction=False).pvalue <= max_p_value
    )
