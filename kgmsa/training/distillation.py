"""Soft training targets from the leave-one-out predictions of a linear probe."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import HeteroData

from kgmsa.data import GraphDataset
from kgmsa.data.inputs import MAX_Z_SCORE
from kgmsa.models import Model, Output, Wiring
from kgmsa.runs.calibration import Calibration
from kgmsa.runs.class_weights import ClassWeights
from kgmsa.runs.inference import infer_in_batches
from kgmsa.schema import GROUP, TEXT
from kgmsa.training.objective import LabeledSplit
from kgmsa.utils.device import DeviceConfig
from kgmsa.utils.logging import logger

#: Relative to features whose squared norm averages 1.
_PENALTIES = 10 ** np.arange(-1, 2.1, 0.25)
#: The approximate number of frames in a batch.
_BATCH_COST = 48_000
_AUTO_WEIGHT = 0.7
#: With more samples, a network is more likely to surpass the probe.
_AUTO_MAX_SAMPLE_COUNT = 2000
#: The fraction of the labels' variance that audio and vision must explain.
_AUTO_MIN_R_SQUARED = 0.03


def add_probe_targets(
    model: Model,
    data: LabeledSplit,
    weight: float | Literal["auto"],
    class_weights: ClassWeights | None,
    device_config: DeviceConfig,
) -> LabeledSplit:
    """Return ``data`` with a ridge probe's predictions as the fraction ``weight`` of its targets.

    Each sample's prediction is fitted without its own label, so it has none of the label noise
    that a network would memorize. Regression labels are interpolated. For classes,
    :class:`~kgmsa.training.objective.Objective` reads the rows that are appended to the labels.
    ``auto`` returns ``data`` unchanged unless :func:`_is_text_weaker` holds on a small single-label
    corpus.
    """
    task, labels = model.spec.task, data.labels.copy()
    is_single_label = not (task.is_regression or task.multilabel)
    targets = (
        np.eye(task.num_outputs)[labels[:, 0].astype(int)] if is_single_label else labels[:, 0]
    )
    modalities = model.spec.modalities
    is_multimodal = TEXT in modalities and len(modalities) > 1
    is_small = len(labels) <= _AUTO_MAX_SAMPLE_COUNT
    if weight == "auto" and not (is_single_label and is_multimodal and is_small):
        return data
    features = _compute_features(model, data, device_config)
    if weight == "auto":
        groups = _find_groups(data.dataset)
        if not _is_text_weaker(features, model.sequences.widths[TEXT], targets, groups):
            return data
        weight = _AUTO_WEIGHT
        logger.info(
            f"using probe_distillation={weight}: on {len(labels):,} training samples, a linear "
            f"probe predicts the labels better from {' and '.join(modalities[1:])} than from text"
        )
    scores = predict_leave_one_out(features, targets.reshape(len(labels), -1))
    if task.is_regression:
        labels[:, 0] += weight * (scores[:, 0] - labels[:, 0])
        return LabeledSplit(data.dataset, labels)

    probabilities = Calibration.fit(scores, labels[:, 0]).predict_probabilities(scores)
    # Calibration leaves probability on a class that no training sample has, or that all have.
    probabilities = np.where(np.ptp(targets, axis=0) == 0, targets, probabilities)
    if is_single_label:
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    else:
        probabilities = np.stack([1 - probabilities, probabilities], axis=1)  # [N, 2, labels]
    if class_weights:
        probabilities = probabilities * class_weights.values.T
    rows = labels, np.full_like(labels[:, :1], weight), probabilities
    return LabeledSplit(data.dataset, np.concatenate(rows, axis=1))


def predict_leave_one_out(
    features: np.ndarray, targets: np.ndarray, groups: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """Return each row's prediction by a ridge regression on the other rows, ``[N, outputs]``.

    ``features`` are centered. Each of ``groups`` has the indices of rows to leave out together.
    The penalty is the one with the lowest squared error of these predictions.
    """
    basis, singular_values, _ = np.linalg.svd(features, full_matrices=False)
    mean = targets.mean(axis=0)
    projected_targets, squared_basis = basis.T @ (targets - mean), basis**2

    def predict(penalty: float) -> np.ndarray:
        shrinkage = singular_values**2 / (singular_values**2 + penalty)
        residuals = targets - mean - basis @ (shrinkage[:, None] * projected_targets)
        leverages = squared_basis @ shrinkage + 1 / len(targets)  # the last term is the intercept's
        errors = residuals / np.maximum(1 - leverages, 1e-6)[:, None]
        for rows in groups:
            hat_block = basis[rows] * shrinkage @ basis[rows].T + 1 / len(targets)
            errors[rows] = np.linalg.solve(np.eye(len(rows)) - hat_block, residuals[rows])
        return targets - errors

    return min(map(predict, _PENALTIES), key=lambda scores: np.square(scores - targets).sum())


def _find_groups(dataset: GraphDataset) -> list[np.ndarray]:
    """Return the indices of each named group's samples, unless one group has all samples."""
    names = pd.Series(dataset.samples.get_strings(GROUP)).iloc[dataset.rows].str.casefold()
    indices_by_name = names.groupby(names.to_numpy()).indices
    return [rows for name, rows in indices_by_name.items() if name and len(rows) < len(names)]


def _is_text_weaker(
    features: np.ndarray, text_width: int, targets: np.ndarray, groups: Sequence[np.ndarray]
) -> bool:
    """Return whether the columns after the text's predict ``targets``, and better than those do.

    Fine-tuning improves only the text features, so the probe is then hard to surpass.
    Whole ``groups`` are left out: a voice can predict its speaker's labels and not generalize.
    """
    text_error, other_error = (
        np.square(predict_leave_one_out(columns, targets, groups) - targets).mean()
        for columns in np.split(features, [text_width], axis=1)
    )
    return other_error < min(text_error, (1 - _AUTO_MIN_R_SQUARED) * targets.var(axis=0).mean())


def _compute_features(model: Model, data: LabeledSplit, device_config: DeviceConfig) -> np.ndarray:
    """Return the standardized node means, ``[N, columns]``, with equal variance per modality."""
    modalities, device = model.spec.modalities, device_config.device

    def pool_nodes(batch: HeteroData) -> Output:
        batch_view = Wiring(batch)
        features, layouts = model.sequences(batch_view), batch_view.layouts(modalities)
        if model.sequences.injection_depth is not None:  # `features` has an earlier layer's states
            features[TEXT] = model.sequences.encode_text(batch_view, lambda states: states)
        means = [layouts[name].mean(features[name]) for name in modalities]
        return Output(torch.cat(means, dim=1).cpu())

    model.to(device).eval()
    with torch.no_grad(), device_config.autocast():
        output = infer_in_batches(
            pool_nodes, "", data.dataset, modalities, device, _BATCH_COST, False
        )
    means = output.scores - output.scores.mean(axis=0)
    z_scores = (means / np.maximum(means.std(axis=0), 1e-4)).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    widths = np.array([model.sequences.widths[name] for name in modalities])
    scales = (widths * len(widths)).astype(np.float32) ** -0.5
    return (z_scores - z_scores.mean(axis=0)) * scales.repeat(widths)
