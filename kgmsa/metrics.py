"""Evaluation metrics. Those of the video corpora follow MMSA's definitions."""

import numpy as np
import pandas as pd

from kgmsa.errors import ConfigError, DataError
from kgmsa.schema import Task

#: Each metric's value on every resample.
Scores = dict[str, np.ndarray]

#: The inclusive upper edges of CH-SIMS's bins.
_SIMS_BIN_EDGES = {"acc3": (-0.1, 0.1), "acc5": (-0.7, -0.1, 0.1, 0.7)}


def score(task: Task, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Compute the evaluation metrics of a task.

    ==================  =====================================================================
    Task                Keys
    ==================  =====================================================================
    scale ``"mosi"``    mae, corr, acc2_non0, f1_non0, acc2_has0, f1_has0, acc5, acc7
    scale ``"sims"``    mae, corr, acc2, f1, acc3, acc5; all after clipping to [-1, 1]
    other regression    mae, corr
    two classes         accuracy; precision, recall and f1 of the second class; macro_f1, uar
    more classes        accuracy, weighted_f1, macro_f1, uar
    multilabel          macro_f1, micro_f1, weighted_f1, weighted_accuracy, jaccard, exact_match
    ==================  =====================================================================

    An undefined metric is 0: ``corr`` if either input is constant (so also for one sample), the
    ``non0`` metrics if every label is 0, and a precision, recall or F1 whose denominator is 0.
    ``macro_f1`` averages over all classes of the task, so an absent class contributes 0. ``uar``
    (unweighted average recall, or balanced accuracy) averages over the classes in ``labels``.

    In a multilabel task, ``labels`` and ``predictions`` are indicators ``[N, classes]``.
    ``weighted_accuracy`` is the mean over classes of the ``uar`` of a class's positive and negative
    samples. ``jaccard`` is the mean over samples of the intersection over the union of the true
    and predicted classes, which is 1 if both are empty.

    Args:
        task: Selects the metrics.
        labels: The regression targets or class indices, ``[N]``.
        predictions: The predicted values or class indices, ``[N]``.

    Returns:
        The value of each metric, by name.

    Raises:
        DataError: If there are no samples, the lengths differ, or a value is not finite.
    """
    metrics = score_resamples(task, labels, predictions, np.ones((1, len(labels))))
    return {name: float(values[0]) for name, values in metrics.items()}


def score_resamples(
    task: Task, labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> Scores:
    """Compute the metrics of :func:`score` on many bootstrap resamples, vectorized.

    Args:
        task: Selects the metrics.
        labels: The regression targets or class indices, ``[N]``.
        predictions: The predicted values or class indices, ``[N]``.
        counts: The multiplicity of each sample in each resample, ``[resamples, N]``.

    Returns:
        The values of each metric, ``[resamples]``, by name.
    """
    labels, predictions = _validate_inputs(task, labels, predictions)
    if task.multilabel:
        return _compute_multilabel_metrics(labels > 0, predictions > 0, counts)
    if not task.is_regression:
        labels, predictions = labels.astype(int), predictions.astype(int)
        if len(task.classes) == 2:
            return _compute_binary_metrics(labels, predictions, counts)
        return _compute_multiclass_metrics(labels, predictions, counts, len(task.classes))
    if task.scale is None:
        return _compute_regression_metrics(labels, predictions, counts)
    # MMSA compares in float32. In float64, a float32 0.1 would lie above the bin edge at 0.1.
    compute_metrics = _compute_mosi_metrics if task.scale == "mosi" else _compute_sims_metrics
    return compute_metrics(labels.astype(np.float32), predictions.astype(np.float32), counts)


def compute_per_class_metrics(
    task: Task, labels: np.ndarray, predictions: np.ndarray
) -> pd.DataFrame:
    """Compute the metrics of each class.

    Args:
        task: A classification task.
        labels: The class indices ``[N]``, or for a multilabel task indicators ``[N, classes]``.
        predictions: The predictions, in the same format.

    Returns:
        A row per class, indexed by its name: ``precision``, ``recall`` and ``f1``, which are 0 if
        undefined; ``support``, its count in ``labels``; and its ``predicted`` count. A
        multilabel task also has each class's ``weighted_accuracy``.

    Raises:
        ConfigError: If ``task`` is a regression.
        DataError: As for :func:`score`.
    """
    if task.is_regression:
        raise ConfigError(f"per-class metrics require classes, but the task has {task}")
    labels, predictions = _validate_inputs(task, labels, predictions)
    true, predicted = (
        values > 0 if task.multilabel else values[:, None] == np.arange(len(task.classes))
        for values in (labels, predictions)
    )
    confusion = _ConfusionCounts(true, predicted, np.ones((1, len(labels)), int))
    rates = "precision", "recall", "f1", *(["weighted_accuracy"] if task.multilabel else [])
    columns = *rates, "support", "predicted"
    return pd.DataFrame(
        {name: getattr(confusion, name)[0] for name in columns},
        pd.Index(task.classes, name="class"),
    )


def metric_names(task: Task) -> list[str]:
    """List the metrics of a task.

    Args:
        task: The classification or regression task.

    Returns:
        The keys that :func:`score` returns. The first is the primary metric.
    """
    labels = np.zeros((1, task.num_outputs) if task.multilabel else 1)
    return list(score(task, labels, labels))


def lower_is_better(metric: str) -> bool:
    """Return whether a metric is minimized.

    Args:
        metric: A name from :func:`metric_names`.
    """
    return metric == "mae"


def is_share(metric: str) -> bool:
    """Return whether a metric is a fraction, which reports format as a percentage.

    Args:
        metric: A name from :func:`metric_names`.
    """
    return metric not in ("mae", "corr")


def _validate_inputs(
    task: Task, labels: np.ndarray, predictions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    convert = np.asarray if task.multilabel else np.ravel
    labels, predictions = convert(labels), convert(predictions)
    if labels.size != predictions.size or not labels.size:
        raise DataError(f"cannot score {predictions.size} predictions against {labels.size} labels")
    for name, values in ("labels", labels), ("predictions", predictions):
        if count := np.count_nonzero(~np.isfinite(values)):
            raise DataError(f"cannot score: {count} of {values.size} {name} are not finite")
        if task.multilabel and (
            values.shape[1:] != (task.num_outputs,) or ((values != 0) & (values != 1)).any()
        ):
            raise DataError(
                f"cannot score: multilabel {name} must be 0 or 1, with shape "
                f"[N, {task.num_outputs}]; got shape {list(values.shape)}"
            )
    return labels, predictions


def _compute_mosi_metrics(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> Scores:
    metrics = _compute_regression_metrics(labels, predictions, counts)
    variants = {
        "non0": (labels > 0, predictions > 0, counts * (labels != 0)),
        "has0": (labels >= 0, predictions >= 0, counts),
    }
    for variant, binary_inputs in variants.items():
        metrics[f"acc2_{variant}"] = _compute_accuracy(*binary_inputs)
        metrics[f"f1_{variant}"] = _count_confusions(*binary_inputs).weighted_f1
    for name, limit in ("acc5", 2), ("acc7", 3):
        true, predicted = (values.clip(-limit, limit).round() for values in (labels, predictions))
        metrics[name] = _compute_accuracy(true, predicted, counts)
    return metrics


def _compute_sims_metrics(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> Scores:
    labels, predictions = labels.clip(-1, 1), predictions.clip(-1, 1)
    metrics = _compute_regression_metrics(labels, predictions, counts)
    metrics["acc2"] = _compute_accuracy(labels > 0, predictions > 0, counts)
    metrics["f1"] = _count_confusions(labels > 0, predictions > 0, counts).weighted_f1
    for name, bin_edges in _SIMS_BIN_EDGES.items():
        digitize = np.array(bin_edges, np.float32).searchsorted
        metrics[name] = _compute_accuracy(digitize(labels), digitize(predictions), counts)
    return metrics


def _compute_binary_metrics(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> Scores:
    confusion = _count_confusions(labels, predictions, counts)
    return {
        "accuracy": _compute_accuracy(labels, predictions, counts),
        "precision": confusion.precision[:, 1],
        "recall": confusion.recall[:, 1],
        "f1": confusion.f1[:, 1],
        "macro_f1": confusion.f1.sum(axis=1) / 2,
        "uar": confusion.uar,
    }


def _compute_multiclass_metrics(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray, class_count: int
) -> Scores:
    confusion = _count_confusions(labels, predictions, counts)
    return {
        "accuracy": _compute_accuracy(labels, predictions, counts),
        "weighted_f1": confusion.weighted_f1,
        "macro_f1": confusion.f1.sum(axis=1) / class_count,
        "uar": confusion.uar,
    }


def _compute_multilabel_metrics(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> Scores:
    confusion = _ConfusionCounts(labels, predictions, counts)
    intersection, union = (labels & predictions).sum(axis=1), (labels | predictions).sum(axis=1)
    return {
        "macro_f1": confusion.f1.mean(axis=1),
        "micro_f1": _average_over_classes(confusion.f1, confusion.support + confusion.predicted),
        "weighted_f1": confusion.weighted_f1,
        "weighted_accuracy": confusion.weighted_accuracy.mean(axis=1),
        "jaccard": _compute_weighted_mean(
            np.where(union, intersection / union.clip(min=1), 1), counts
        ),
        "exact_match": _compute_accuracy(intersection, union, counts),
    }


def _compute_regression_metrics(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> Scores:
    stacked = np.array([labels, predictions], np.float64)
    x, y = stacked - stacked.mean(axis=1, keepdims=True)
    covariance = _compute_weighted_mean(x * y, counts) - _compute_weighted_mean(
        x, counts
    ) * _compute_weighted_mean(y, counts)
    corr = _divide_or_zero(
        covariance, _compute_weighted_std(x, counts) * _compute_weighted_std(y, counts)
    )
    return {
        "mae": _compute_weighted_mean(np.abs(stacked[0] - stacked[1]), counts),
        "corr": corr.clip(-1, 1),
    }


def _compute_weighted_std(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    mean_square = _compute_weighted_mean(values**2, counts)
    variance = mean_square - _compute_weighted_mean(values, counts) ** 2
    # Rounding error gives a constant input a small nonzero variance.
    return np.sqrt(np.where(variance > 1e-10 * mean_square, variance, 0))


def _compute_accuracy(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    return _compute_weighted_mean(labels == predictions, counts)


class _ConfusionCounts:
    """Per-class counts and rates ``[resamples, classes]``, from boolean masks ``[N, classes]``."""

    def __init__(self, true: np.ndarray, predicted: np.ndarray, counts: np.ndarray) -> None:
        self.support, self.predicted = counts @ true, counts @ predicted
        self._sample_count = counts.sum(axis=1, keepdims=True)
        self.true_positives = counts @ (true & predicted)
        self.precision = _divide_or_zero(self.true_positives, self.predicted)
        self.recall = _divide_or_zero(self.true_positives, self.support)
        self.f1 = _divide_or_zero(2 * self.true_positives, self.support + self.predicted)

    @property
    def weighted_f1(self) -> np.ndarray:
        return _average_over_classes(self.f1, self.support)

    @property
    def uar(self) -> np.ndarray:
        return _average_over_classes(self.recall, self.support > 0)

    @property
    def weighted_accuracy(self) -> np.ndarray:
        """Each class's mean of recall and specificity, or the one of them that is defined."""
        negatives = self._sample_count - self.support
        specificity = _divide_or_zero(negatives - self.predicted + self.true_positives, negatives)
        return _divide_or_zero(
            self.recall + specificity, np.sign(self.support) + np.sign(negatives)
        )


def _count_confusions(
    labels: np.ndarray, predictions: np.ndarray, counts: np.ndarray
) -> _ConfusionCounts:
    """Count classes 0 and 1, and every other class that occurs."""
    classes = np.union1d([0, 1], [labels, predictions])
    return _ConfusionCounts(labels[:, None] == classes, predictions[:, None] == classes, counts)


def _average_over_classes(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _divide_or_zero((values * weights).sum(axis=1), weights.sum(axis=1))


def _compute_weighted_mean(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return _divide_or_zero(counts @ values, counts.sum(axis=1))


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator > 0)
