"""Convert logits to probabilities and labels, with parameters fitted on the validation split."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from kgmsa.runs.class_weights import ClassWeights

_THRESHOLDS = np.arange(5, 96) / 100
#: The best threshold is about half the best F1, which can be small for a rare label.
_POSITIVE_F1_THRESHOLDS = np.arange(1, 96) / 100
#: The sample count at which labels and calibrated probabilities weigh equally on the threshold.
_PRIOR_SAMPLE_COUNT = 500


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling; for two classes, Platt scaling and a decision threshold.

    Args:
        scale: The factor applied to the logits (the inverse temperature).
        bias: The offset added to the last class's logit.
        threshold: With two classes, the minimum probability at which the second is predicted.
        offsets: With more classes, each logit's offset that removes the effect of class weights
            from the probabilities. The predicted class does not depend on it.
        per_label: For a multilabel task, each label's calibration as two classes.
    """

    scale: float = 1.0
    bias: float = 0.0
    threshold: float = 0.5
    offsets: tuple[float, ...] = ()
    per_label: tuple["Calibration", ...] = ()

    @classmethod
    def fit(
        cls, logits: np.ndarray, labels: np.ndarray, class_weights: ClassWeights | None = None
    ) -> "Calibration":
        """Minimize the log loss, then select the threshold with the best macro F1.

        With one class in ``labels``, nothing is fitted: the optimum would always predict it.
        The probabilities estimate unweighted frequencies; ``class_weights``, those of training,
        apply to the decision. If ``labels`` are indicators ``[N, classes]``, each label is fitted
        separately and, without weights, its threshold maximizes the F1 of its positive samples.
        """
        if labels.ndim == 1:
            return cls._fit_single_label(logits, labels, class_weights, is_macro=True)
        per_label = tuple(
            cls._fit_single_label(
                _select_label(logits, index),
                labels[:, index],
                class_weights and class_weights.select_label(index),
                # With weights, predicting only positives would often have the best positive F1.
                is_macro=class_weights is not None,
            )
            for index in range(labels.shape[1])
        )
        return cls(per_label=per_label)

    @classmethod
    def _fit_single_label(
        cls,
        logits: np.ndarray,
        labels: np.ndarray,
        class_weights: ClassWeights | None,
        is_macro: bool,
    ) -> "Calibration":
        if len(np.unique(labels)) < 2:
            return cls()
        logits, class_count = logits.astype(np.float64), logits.shape[1]
        # Platt's soft targets keep the scale finite when the classes are separable.
        one_hot = np.eye(class_count)[labels.astype(int)]
        counts = one_hot @ one_hot.sum(axis=0)
        targets = (one_hot * counts[:, None] + 1) / (counts[:, None] + class_count)

        def create_calibration(scale: float, offset_coefficient: float) -> "Calibration":
            if class_weights and class_count > 2:
                return cls(
                    scale,
                    offsets=tuple((-offset_coefficient * np.log(class_weights.values)).tolist()),
                )
            return cls(scale, offset_coefficient)

        def compute_log_loss(parameters: np.ndarray) -> float:
            scaled = create_calibration(*parameters)._scale_logits(logits)
            return -(targets * special.log_softmax(scaled, axis=1)).sum(axis=1).mean()

        bounds = [(0.01, 100), (-20, 20) if class_count == 2 or class_weights else (0, 0)]
        optimum = optimize.minimize(compute_log_loss, [1.0, 0.0], bounds=bounds).x
        calibration = create_calibration(*optimum.tolist())
        if class_count > 2:
            return calibration
        # Relative to this split's frequencies, which may differ from those of training.
        weights = class_weights.priors / one_hot.mean(axis=0) if class_weights else np.ones(2)
        probabilities = calibration.predict_probabilities(logits)[:, 1]
        threshold = _find_best_threshold(probabilities, labels, weights, is_macro)
        return replace(calibration, threshold=threshold)

    def predict_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return calibrated class probabilities, with shape ``[N, class_count]``."""
        if self.per_label:
            return np.column_stack(
                [
                    calibration.predict_probabilities(_select_label(logits, index))[:, 1]
                    for index, calibration in enumerate(self.per_label)
                ]
            )
        return special.softmax(self._scale_logits(logits.astype(np.float64)), axis=1)

    def predict_labels(self, logits: np.ndarray) -> np.ndarray:
        """Return each sample's class index, regression value, or multilabel indicators."""
        if self.per_label:
            thresholds = [calibration.threshold for calibration in self.per_label]
            return (self.predict_probabilities(logits) >= thresholds).astype(np.int64)
        if logits.shape[1] == 1:
            return logits[:, 0]
        if logits.shape[1] == 2:
            return (self.predict_probabilities(logits)[:, 1] >= self.threshold).astype(np.int64)
        return logits.argmax(axis=1)

    def predict_top_class(self, logits: np.ndarray) -> np.ndarray:
        """Return each sample's predicted class index, or the first of :meth:`rank_labels`."""
        return self.rank_labels(logits)[:, 0] if self.per_label else self.predict_labels(logits)

    def rank_labels(self, logits: np.ndarray) -> np.ndarray:
        """Sort each sample's label indices by descending probability, predicted labels first."""
        priorities = self.predict_labels(logits) + self.predict_probabilities(logits)
        return (-priorities).argsort(axis=1, kind="stable")

    def _scale_logits(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits + (self.offsets or self.bias * np.eye(logits.shape[1])[-1])


def _select_label(logits: np.ndarray, index: int) -> np.ndarray:
    """Return one label's logits as those of two classes, ``[N, 2]``."""
    return np.pad(logits[:, [index]], [(0, 0), (1, 0)])


def _find_best_threshold(
    positive_probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray, is_macro: bool
) -> float:
    """Maximize the macro or positive F1 of soft labels, with each class counted by ``weights``."""
    # Macro F1 is used because accuracy is nearly constant over thresholds at which recall varies.
    grid = _THRESHOLDS if is_macro else _POSITIVE_F1_THRESHOLDS
    # The grid applies to the probabilities of the weighted classes.
    thresholds = grid * weights[0] / (weights[1] + grid * (weights[0] - weights[1]))
    order = positive_probabilities.argsort(kind="stable")
    probabilities, labels = positive_probabilities[order], labels[order]
    # Where the classes overlap, the maximum of the F1 of few hard labels is mostly noise.
    has_overlap = (labels[1:] < labels[:-1]).any()
    shrinkage = _PRIOR_SAMPLE_COUNT / (_PRIOR_SAMPLE_COUNT + len(labels)) if has_overlap else 0.0
    soft_labels = labels + shrinkage * (probabilities - labels)
    sample_counts = weights[:, None] * [1 - soft_labels, soft_labels]  # [2, samples]
    cumulative_counts = np.pad(sample_counts.cumsum(axis=1), [(0, 0), (1, 0)])
    support = cumulative_counts[:, -1:]
    counts_below_threshold = cumulative_counts[:, probabilities.searchsorted(thresholds)]
    true_positives = np.array(
        [counts_below_threshold[0], support[1] - counts_below_threshold[1]]
    )  # [2, thresholds]
    f1 = (
        2
        * true_positives
        / (2 * true_positives + (support - true_positives).sum(axis=0)).clip(min=1e-12)
    )
    objective = f1.sum(axis=0) if is_macro else f1[1]
    distances = np.where(objective == objective.max(), np.abs(grid - 0.5), np.inf)
    return float(thresholds[distances.argmin()])
