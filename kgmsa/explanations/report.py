"""The evaluation report of a run on one split."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kgmsa.explanations.figures import plot_calibration, plot_predictions
from kgmsa.explanations.multilabel import compute_confusion_counts, parse_indicators
from kgmsa.explanations.page import Page, render_template
from kgmsa.schema import Task

_BIN_COUNT, _MAX_ERROR_ROWS = 10, 20


@dataclass(frozen=True, repr=False, eq=False)
class SplitReport(Page):
    """The report that ``evaluate --report`` writes.

    Args:
        about: The page header: the names of the run, its model and the split.
        task: The prediction task.
        language: The language of the run's texts.
        metrics: The metrics that ``evaluate`` returns.
        samples: The table that ``predict`` returns, with each sample's ``text`` and its
            ``label``: a regression target or a class name.
    """

    about: dict[str, str]
    task: Task
    language: str
    metrics: dict[str, float]
    samples: pd.DataFrame

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """The confusion matrix: rows are true classes, and columns are predicted classes.

        For a multilabel task, the columns are the true and false positives and negatives.
        """
        if self.task.multilabel:
            return compute_confusion_counts(self.samples, self.task)
        counts = pd.crosstab(self.samples["label"], self.samples["prediction"])
        return counts.reindex(index=self.task.classes, columns=self.task.classes, fill_value=0)

    @cached_property
    def calibration(self) -> pd.DataFrame:
        """Each bin's mean ``predicted`` and ``observed`` value, and its number of ``samples``."""
        predicted, observed = self._get_predicted_and_observed()
        if self.task.is_regression:
            bins = np.ceil(predicted.rank(pct=True) * _BIN_COUNT)
        else:
            bins = np.floor(predicted * _BIN_COUNT).clip(upper=_BIN_COUNT - 1)
        grouped = pd.DataFrame({"predicted": predicted, "observed": observed}).groupby(bins)
        return grouped.mean().assign(samples=grouped.size()).reset_index(drop=True)

    @property
    def calibration_error(self) -> float:
        """The mean of ``abs(predicted - observed)`` over the bins, weighted by sample count."""
        bins = self.calibration
        absolute_errors = (bins["predicted"] - bins["observed"]).abs()
        return float(np.average(absolute_errors, weights=bins["samples"]))

    @cached_property
    def worst(self) -> pd.DataFrame:
        """The 20 samples with the largest ``error``: the absolute error, or 1 - p(true class)."""
        samples = self.samples
        if self.task.is_regression:
            error = (samples["prediction"] - samples["label"]).abs()
        elif self.task.multilabel:
            predicted, observed = self._get_predicted_and_observed()
            error = (predicted - observed).abs().to_numpy().reshape(len(samples), -1).max(axis=1)
        else:
            error = 1 - self._get_class_probability("label")
        is_incorrect = samples["prediction"] != samples["label"]
        return samples.assign(error=error)[is_incorrect].nlargest(_MAX_ERROR_ROWS, "error")

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The figures by name: ``calibration``, and for regression also ``scatter``."""
        if not self.task.is_regression:
            axis_labels = "predicted probability", "observed frequency"
            return {"calibration": plot_calibration(self.calibration, *axis_labels)}
        return {
            "scatter": plot_predictions(self.samples["label"], self.samples["prediction"]),
            "calibration": plot_calibration(self.calibration, "mean prediction", "mean label"),
        }

    def to_html(self) -> str:
        """Render the report.

        Returns:
            A self-contained HTML document.
        """
        return render_template("report.html", **vars(self) | {"result": self})

    def _get_predicted_and_observed(self) -> tuple[pd.Series, pd.Series]:
        samples, classes = self.samples, self.task.classes
        if self.task.is_regression:
            return samples["prediction"], samples["label"]
        if self.task.multilabel:  # one entry per sample and class
            tables = (
                samples[[f"p_{x}" for x in classes]],
                parse_indicators(samples["label"], self.task),
            )
            predicted, observed = (pd.Series(table.to_numpy(float).ravel()) for table in tables)
            return predicted, observed
        if len(classes) == 2:
            return samples[f"p_{classes[1]}"], samples["label"] == classes[1]
        return self._get_class_probability("prediction"), samples["label"] == samples["prediction"]

    def _get_class_probability(self, column: str) -> pd.Series:
        samples = self.samples
        return sum(samples[f"p_{name}"] * (samples[column] == name) for name in self.task.classes)
