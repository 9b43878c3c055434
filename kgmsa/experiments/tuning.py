"""The result of a hyperparameter search, which loads without Optuna."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd

from kgmsa.errors import RunError
from kgmsa.experiments.workspace import BEST_CONFIG_FILENAME, TRIALS_FILENAME
from kgmsa.metrics import lower_is_better
from kgmsa.utils.manifest import SEARCH
from kgmsa.utils.notebook import Rows, RowSummary
from kgmsa.utils.paths import PathLikeMixin


@dataclass(frozen=True)
class Tuning(RowSummary, PathLikeMixin):
    """The result of :func:`~kgmsa.tune`.

    Args:
        path: The search directory.
        config: The path of the best trial's config file, for ``train --config``.
        tuned: A description of the model, modalities, encoder, seed and dataset.
        metric: The name of the optimized validation metric.
        score: The best trial's value of ``metric``. Selection biases it optimistically.
        settings: The best trial's hyperparameters; empty if the untuned first trial is the best.
        table: The contents of ``trials.csv``, with one row per trial.
        failures: The error message of each trial that failed in this call.
    """

    path: Path
    config: Path
    tuned: str
    metric: str
    score: float
    settings: dict[str, Any]
    table: pd.DataFrame = field(repr=False)
    failures: dict[str, str]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load a finished or unfinished search.

        Args:
            path: The search directory.

        Returns:
            The result of the trials so far, with empty ``failures``.

        Raises:
            RunError: If the search has no complete trial.
        """
        manifest = SEARCH.read(path)
        if not (path / BEST_CONFIG_FILENAME).exists():
            raise RunError(f"{path} has no complete trial yet")
        table = _read_trials(path / TRIALS_FILENAME, list(manifest["space"]))
        metric = _find_metric_columns(table)[0].removeprefix("valid_")
        metric_values = table[f"valid_{metric}"][table["state"] == "complete"]
        best_index = metric_values.idxmin() if lower_is_better(metric) else metric_values.idxmax()
        best_settings = (
            table[list(manifest["space"])].to_dict("records")[best_index] if best_index else {}
        )
        return cls(
            path,
            path / BEST_CONFIG_FILENAME,
            manifest["tuned"],
            metric,
            float(metric_values[best_index]),
            best_settings,
            table,
            {},
        )

    def _list_rows(self) -> Rows:
        state_counts = self.table["state"].value_counts()
        untuned_trial = self.table.iloc[0]
        untuned_score = (
            f"{untuned_trial[f'valid_{self.metric}']:.4f}"
            if untuned_trial.state == "complete"
            else None
        )
        rows = [
            ("tuned", self.tuned),
            ("trials", ", ".join(f"{count} {state}" for state, count in state_counts.items())),
            (
                f"validation {self.metric}",
                f"{self.score:.4f}; untuned {untuned_score or untuned_trial.state}",
            ),
            *(
                (key, f"{value:.3g}" if isinstance(value, float) else value)
                for key, value in self.settings.items()
            ),
            ("config", self.config),
        ]
        return rows


def _find_metric_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table.select_dtypes("number") if name.startswith("valid_")]


def _read_trials(path: Path, tuned_keys: list[str]) -> pd.DataFrame:
    """Read ``trials.csv``; raise ``RunError`` unless it has all columns and a complete trial."""
    try:
        # Before pandas 3.1, the default engine misreads the last digit of many floats.
        table = pd.read_csv(path, engine="pyarrow")
    except (OSError, ValueError) as error:
        raise RunError(f"{path} is missing or corrupt ({error})") from error
    metric_column = next(iter(_find_metric_columns(table)), "valid_<metric>")
    for column in "state", metric_column, *tuned_keys:
        if column not in table:
            raise RunError(f"{path} is corrupt: the column {column} is missing or invalid")
    if table[metric_column][table["state"] == "complete"].isna().all():
        raise RunError(
            f"{path} is corrupt: no complete trial has a value in the column {metric_column}"
        )
    return table
