"""Standardize regression labels for training, and convert predictions back to their scale."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
from torch import Tensor

from kgmsa.data import Store
from kgmsa.models import Output
from kgmsa.schema import Task

ArrayT = TypeVar("ArrayT", np.ndarray, Tensor)


@dataclass(frozen=True)
class LabelScale:
    """The training labels' mean and standard deviation. The defaults are the identity."""

    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def fit(cls, store: Store, task: Task) -> Self:
        """Fit on the training split of ``store``."""
        return cls.from_labels(
            store.samples.labels[store.samples.get_split_indices("train"), 0], task
        )

    @classmethod
    def from_labels(cls, labels: np.ndarray, task: Task) -> Self:
        """Fit on ``labels``; return the identity for classification, or if ``task.scale`` is set.

        The papers' hyperparameters assume unstandardized labels on the published scales.
        """
        if not task.is_regression or task.scale:
            return cls()
        return cls(float(labels.mean()), float(labels.std()) or 1.0)

    def standardize(self, labels: np.ndarray) -> np.ndarray:
        """Return ``(labels - mean) / deviation``."""
        # The identity would copy the broadcast labels of a multilabel task.
        return labels if self == LabelScale() else (labels - self.mean) / self.deviation

    def inverse_transform(self, predictions: ArrayT) -> ArrayT:
        """Invert :meth:`standardize`."""
        return predictions * self.deviation + self.mean

    def restore_output(self, _model: Any, _inputs: Any, output: Output) -> Output:
        """Convert ``output`` to the labels' original scale; used as a forward hook."""
        unimodal = {
            name: self.inverse_transform(scores) for name, scores in output.unimodal.items()
        }
        return replace(output, scores=self.inverse_transform(output.scores), unimodal=unimodal)
