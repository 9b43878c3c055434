"""Execute a study: train each pending run of its plan, score it, and update the summary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from kgmsa import schema
from kgmsa.data import Store
from kgmsa.data.fold_store import Fold, get_fold, select_fold
from kgmsa.errors import ConfigError, KgmsaError, RunError
from kgmsa.experiments.folds import build_assignment_table
from kgmsa.experiments.markup import format_html, format_latex, format_markdown, format_plain_text
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.experiments.plan import Plan, RunKey
from kgmsa.experiments.plot import plot_study
from kgmsa.experiments.scoring import EvaluationSplit, ScoredRun
from kgmsa.experiments.study_directory import FOLDS_FILENAME, RESULTS_FILENAME, StudyDirectory
from kgmsa.experiments.summarizer import Summarizer
from kgmsa.experiments.summary import SUMMARY_FILENAME, Summary, load_summary
from kgmsa.experiments.tasks import Failure, Task
from kgmsa.experiments.variants import Variant, prefix_errors
from kgmsa.experiments.workspace import create_failure_error
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.labels import resolve_run_task
from kgmsa.settings import as_dict
from kgmsa.training.checkpoints import has_checkpoint_or_weights
from kgmsa.utils.io import write_json, write_text
from kgmsa.utils.logging import logger
from kgmsa.utils.manifest import RUN
from kgmsa.utils.paths import PathLikeMixin
from kgmsa.utils.tables import format_csv

#: Called with the current state of the study.
UpdateCallback = Callable[["Study"], None]


@dataclass(frozen=True)
class Study(PathLikeMixin):
    """The result of :func:`~kgmsa.compare` and :func:`~kgmsa.ablate`.

    Args:
        path: The study directory.
        table: The contents of ``results.csv``, with one row per finished run.
        summary: The mean scores, confidence intervals, parameter counts and training times.
        failures: The error message of each failed run, keyed by model name, seed and any fold.
    """

    path: Path
    table: pd.DataFrame = field(repr=False)
    summary: Summary = field(repr=False)
    failures: dict[str, str]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load a finished or unfinished study.

        Args:
            path: The study directory.

        Returns:
            The study. Its ``failures`` is empty; failed runs are listed in ``summary.missing``.

        Raises:
            RunError: If the study has no finished run or, with folds, no finished seed.
        """
        directory = StudyDirectory(path)
        directory.read_manifest()  # raises if the format version is unsupported
        if not (rows := directory.read_rows()):
            raise RunError(f"{path} has no finished run yet")
        if next(iter(rows)).fold is not None and not (path / SUMMARY_FILENAME).exists():
            raise RunError(f"{path} has {len(rows)} finished run(s), but no seed has all its folds")
        return cls(path, pd.DataFrame(list(rows.values())), load_summary(path), {})

    def _repr_html_(self) -> str:
        return format_html(self.summary, self.failures)

    def __str__(self) -> str:
        return format_plain_text(self.summary)


class Runner:
    """Executes a study. The constructor validates the inputs; only :meth:`run` writes files.

    Args:
        options: The store and the settings common to all runs.
        requested_plan: The runs requested by this call.
        variants: The plan's variants, including settings that do not affect results.
        folds: The plan's cross-validation folds, if any.
        modality_descriptions: The ``modalities`` column of ``results.csv``, by variant name.
        output_directory: The study directory.
        keep_runs: If ``True``, run directories are not deleted after scoring.
        on_update: Called after each update of the summary files.
    """

    def __init__(
        self,
        options: ExperimentOptions,
        requested_plan: Plan,
        variants: list[Variant],
        folds: list[Fold],
        modality_descriptions: dict[str, str],
        output_directory: Path,
        keep_runs: bool,
        on_update: UpdateCallback | None,
    ) -> None:
        self._settings = {variant.name: variant.settings for variant in variants}
        self._options, self._modality_descriptions = options, modality_descriptions
        self._requested_plan, self._folds = requested_plan, folds
        self._directory = StudyDirectory(output_directory)
        self._keep_runs, self._on_update = keep_runs, on_update
        prediction_tasks = {
            resolve_run_task(options.store, self._resolve_run_config(run))
            for run in requested_plan.runs
        }
        if len(prediction_tasks) > 1:
            raise ConfigError(
                "the variants differ in their task, so their scores are not comparable; "
                "use the same task setting for all variants"
            )
        stores: dict[str | None, Store] = {
            fold.name: select_fold(options.store, fold) for fold in folds
        }
        prediction_task, init_from_paths = prediction_tasks.pop(), requested_plan.source_runs
        self._evaluation_splits = {
            name: EvaluationSplit.from_store(
                store, requested_plan.split, prediction_task, init_from_paths
            )
            for name, store in (stores or {None: options.store}).items()
        }
        splits = self._evaluation_splits.values()
        self._requested_plan = requested_plan.with_excluded_samples(
            [index for split in splits for index in split.excluded_indices]
        )
        self._directory.merge_plan(self._requested_plan)
        self._dry_run_models()

    def _resolve_run_config(self, run: RunKey) -> TrainConfig:
        return self._options.resolve_config(self._settings[run.model] | {"seed": run.seed})

    def _get_fold(self, run: RunKey) -> Fold | None:
        return get_fold(self._evaluation_splits[run.fold].store)

    def _get_pending_runs(self) -> list[RunKey]:
        """Return unfinished runs sorted by seed, so that a partial study covers all models."""
        finished_runs = self._directory.find_finished_runs()
        return sorted(
            (run for run in self._requested_plan.runs if run not in finished_runs),
            key=lambda run: run.seed,
        )

    def _dry_run_models(self) -> None:
        """Dry-run each pending model. Re-raise a ``KgmsaError``; other errors only if all fail."""
        runs, crash_count = {run.model: run for run in self._get_pending_runs()}, 0
        for name, run in runs.items():
            try:
                with prefix_errors(name):
                    self._options.dry_run(self._resolve_run_config(run), self._get_fold(run))
            except KgmsaError:
                raise
            except Exception as error:
                crash_count += 1
                if crash_count == len(runs):
                    error.add_note(f"in the dry run of {name}")
                    raise
                message = Failure.from_exception(error).message
                logger.warning(f"{name}: {message}; its runs are likely to fail")

    def run(self) -> Study:
        """Train and score each run that has no row yet."""
        directory = self._directory
        with directory.acquire_lock():
            # Merge again under the lock, since another process may have extended the plan.
            plan = directory.merge_plan(self._requested_plan)
            directory.write_manifest(as_dict(plan))
            if self._folds:
                excluded = [split.excluded_indices for split in self._evaluation_splits.values()]
                assignment = build_assignment_table(
                    self._options.store, self._folds, plan.split, excluded
                )
                write_text(directory.path / FOLDS_FILENAME, format_csv(assignment))
            study = self._write_reports(plan) if directory.read_rows() else None
            pending_runs = self._get_pending_runs()
            with self._options.open_executor() as executor:
                for number, run in enumerate(pending_runs, 1):
                    executor.submit(self._create_task(run, f"run {number} of {len(pending_runs)}"))
                for completed in executor.iterate_completed():
                    for task, result in completed:
                        self._record_result(plan, task.key, result)
                    if not all(isinstance(result, Failure) for _, result in completed):
                        study = self._write_reports(plan)
        if study is None:
            raise create_failure_error(directory.failures, directory.path)
        logger.info(
            f"wrote {RESULTS_FILENAME}, summary.md, summary.tex and summary.png "
            f"into {directory.path}"
        )
        return replace(study, failures=dict(directory.failures))

    def _create_task(self, run: RunKey, progress: str) -> Task:
        options = self._options
        config = self._resolve_run_config(run)
        evaluation_split = self._evaluation_splits[run.fold]
        split_fields = (
            evaluation_split.split,
            evaluation_split.task,
            evaluation_split.labels,
            evaluation_split.excluded_indices,
        )
        path, name = self._directory.get_run_path(run), str(run)
        variant_fields = run.model, self._modality_descriptions[run.model]
        function = partial(
            _train_and_score,
            options,
            *variant_fields,
            config,
            path,
            self._get_fold(run),
            split_fields,
        )
        return Task(run, name, f"{progress}: {name}", function, options.collect_settings(config))

    def _record_result(self, plan: Plan, run: RunKey, result: ScoredRun | Failure) -> None:
        directory, path = self._directory, self._directory.get_run_path(run)
        if isinstance(result, Failure):
            directory.record_failure(str(run), result)
            # Delete a run without a checkpoint, so that a retry may use different settings.
            if RUN.exists_in(path) and not has_checkpoint_or_weights(path):
                directory.delete_run(path)
        else:
            directory.add_result(plan, *result)
            if not self._keep_runs:
                directory.delete_run(path)

    def _write_reports(self, plan: Plan) -> Study | None:
        """Update the summary files; return ``None`` if no seed has finished all its folds."""
        directory = self._directory
        summarizer = Summarizer(self._directory, plan, self._evaluation_splits)
        if summarizer.seed_table.empty:
            return None
        study = Study(
            directory.path,
            summarizer.run_table,
            summarizer.build_summary(),
            dict(directory.failures),
        )
        write_text(directory.path / RESULTS_FILENAME, format_csv(study.table))
        write_json(directory.path / SUMMARY_FILENAME, as_dict(study.summary))
        write_text(directory.path / "summary.md", format_markdown(study.summary))
        write_text(directory.path / "summary.tex", format_latex(study.summary))
        plot_study(study.summary, summarizer.seed_table, directory.path / "summary.png")
        if self._on_update:
            self._on_update(study)
        return study


def _train_and_score(
    options: ExperimentOptions,
    model_name: str,
    modality_description: str,
    config: TrainConfig,
    run_directory: Path,
    fold: Fold | None,
    split_fields: tuple[str, schema.Task, np.ndarray, Sequence[int]],
    device: str,
) -> ScoredRun:
    run = options.train_run(config, run_directory, device, fold=fold)
    evaluation_split = EvaluationSplit(select_fold(options.store, fold), *split_fields)
    return evaluation_split.score_run(run, model_name, modality_description, device)
