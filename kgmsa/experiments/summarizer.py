"""Compute a study's summary from its result rows and predictions."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from kgmsa.data import Store
from kgmsa.experiments.bootstrap import compute_difference_interval
from kgmsa.experiments.plan import Plan
from kgmsa.experiments.scoring import EvaluationSplit, get_column_name
from kgmsa.experiments.study_directory import OPTIONAL_METRICS, StudyDirectory
from kgmsa.experiments.summary import Difference, ModelSummary, Score, Summary
from kgmsa.metrics import metric_names, score


class Summarizer:
    """Aggregates the finished runs in ``directory``, of which there must be at least one.

    Args:
        directory: The study's files.
        plan: The study's plan.
        evaluation_splits: The compared split by fold name, or under ``None`` without folds.
    """

    def __init__(
        self,
        directory: StudyDirectory,
        plan: Plan,
        evaluation_splits: Mapping[str | None, EvaluationSplit],
    ) -> None:
        self._directory, self._plan, self._evaluation_splits = directory, plan, evaluation_splits
        first_split = next(iter(evaluation_splits.values()))
        self._store, self._task = first_split.store, first_split.task
        self._labels = np.concatenate([split.labels for split in evaluation_splits.values()])
        rows = directory.read_rows().values()
        self._metrics = [
            metric
            for metric in metric_names(self._task)
            if metric not in OPTIONAL_METRICS
            or all(get_column_name("valid", metric) in row for row in rows)
        ]
        self._reference = next(iter(plan.entries))
        metric_columns = [
            get_column_name(split, metric)
            for split in (plan.split, "valid")
            for metric in self._metrics
        ]
        self.run_table = directory.read_results_table(plan, metric_columns)
        #: One row per model and seed. A seed with an unfinished fold has none.
        self.seed_table = self._pool_folds(metric_columns) if plan.folds else self.run_table
        self._rows_by_model = dict(list(self.seed_table.groupby("model", sort=False)))

    def _pool_folds(self, metric_columns: list[str]) -> pd.DataFrame:
        """Merge each seed's rows: score its pooled predictions, and average the other scores."""
        seed_rows = []
        for _, rows in self.run_table.groupby(["model", "seed"], sort=False):
            row = (
                rows.iloc[0].to_dict()
                | rows[[*{*metric_columns}, "train_seconds"]].mean().to_dict()
            )
            predictions = self._load_seed_predictions(row["model"], row["seed"])
            if len(rows) == len(self._plan.folds) and predictions is not None:
                for metric, value in score(self._task, self._labels, predictions).items():
                    row[get_column_name(self._plan.split, metric)] = value
                seed_rows.append(row)
        return pd.DataFrame(seed_rows, columns=self.run_table.columns)

    def build_summary(self) -> Summary:
        """Return the statistics of every model that has a finished run."""
        store, finished_runs = self._store, self._directory.find_finished_runs()
        return Summary(
            dataset=store.title,
            split=self._plan.split,
            samples=len(self._labels),
            metrics=self._metrics,
            reference=self._reference,
            models=[
                self._summarize_model(name, rows) for name, rows in self._rows_by_model.items()
            ],
            missing=[str(run) for run in self._plan.runs if run not in finished_runs],
            hardware=list(self.run_table["hardware"].unique()),
            notes=_get_data_notes(store, bool(self._plan.folds)),
            commands=self._plan.commands,
            folds=len(self._plan.folds) or None,
        )

    def _summarize_model(self, name: str, rows: pd.DataFrame) -> ModelSummary:
        first_row, entry = rows.iloc[0], self._plan.entries[name]
        splits = dict.fromkeys([self._plan.split, "valid"])
        return ModelSummary(
            name=name,
            modalities=first_row["modalities"],
            encoder=first_row["encoder"],
            seeds=rows["seed"].tolist(),
            scores={split: self._aggregate_scores(rows, split) for split in splits},
            differences=self._compute_differences(name),
            # Published scores are test scores, so a validation-only study omits them.
            published={
                metric: value for metric, value in entry.published.items() if metric in rows
            },
            published_modalities=entry.published_modalities,
            parameters=int(first_row["parameters"]),
            encoder_parameters=int(first_row["encoder_parameters"]),
            train_seconds=float(rows["train_seconds"].mean()),
        )

    def _aggregate_scores(self, rows: pd.DataFrame, split: str) -> dict[str, Score]:
        by_metric = {metric: rows[get_column_name(split, metric)] for metric in self._metrics}
        return {
            metric: Score(float(values.mean()), float(values.std()) if len(values) > 1 else None)
            for metric, values in by_metric.items()
        }

    def _compute_differences(self, name: str) -> dict[str, Difference]:
        reference_predictions = self._load_predictions(self._reference)
        model_predictions = self._load_predictions(name)
        if name == self._reference or not reference_predictions or not model_predictions:
            return {}
        intervals = compute_difference_interval(
            self._task, self._labels, reference_predictions, model_predictions
        )
        reference_scores, model_scores = (
            self._aggregate_scores(self._rows_by_model[model], self._plan.split)
            for model in (self._reference, name)
        )
        return {
            metric: Difference(
                model_scores[metric].mean - reference_scores[metric].mean, *intervals[metric]
            )
            for metric in self._metrics
        }

    def _load_predictions(self, name: str) -> list[np.ndarray]:
        """Return the predictions of each seed of model ``name``, or ``[]`` if any is missing.

        An interval from a subset of the seeds would not match the mean scores.
        """
        seeds = self._rows_by_model[name]["seed"] if name in self._rows_by_model else []
        loaded = [
            predictions
            for seed in seeds
            if (predictions := self._load_seed_predictions(name, seed)) is not None
        ]
        return loaded if len(loaded) == len(seeds) else []

    def _load_seed_predictions(self, name: str, seed: int) -> np.ndarray | None:
        """Return a seed's predictions in the order of the labels; ``None`` if any is missing."""
        parts = []
        for run in self._plan.get_seed_runs(name, seed):
            shape = self._evaluation_splits[run.fold].labels.shape
            if (predictions := self._directory.load_predictions(run, shape)) is None:
                return None
            parts.append(predictions)
        return np.concatenate(parts)


def _get_data_notes(store: Store, has_folds: bool) -> list[str]:
    notes = []
    if cleaning := [name for name, is_enabled in store.settings["cleaning"].items() if is_enabled]:
        notes.append(f"Text cleaning: {', '.join(cleaning)}.")
    if store.manifest.standard_sizes if has_folds else store.unmet_standard_sizes:
        notes.append(
            "The splits are not the standard ones, so published scores are not comparable."
        )
    return notes
