"""A study's files. The plan, results and predictions suffice to resume it on another machine."""

import json
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from kgmsa.errors import RunError
from kgmsa.experiments.plan import Plan, RunKey
from kgmsa.experiments.workspace import Workspace, sanitize_filename
from kgmsa.settings import parse_settings
from kgmsa.utils.io import write_atomically, write_text
from kgmsa.utils.manifest import RUN, STUDY
from kgmsa.utils.tables import format_csv

RESULTS_FILENAME, _PREDICTIONS_DIRECTORY = "results.csv", "predictions"
_TEXT_COLUMNS = "model", "dataset", "modalities", "encoder", "hardware"
FOLDS_FILENAME = "folds.csv"
_COST_COLUMNS = "parameters", "encoder_parameters", "train_seconds"
#: The rows of runs that finished before version 0.6 lack these metrics.
OPTIONAL_METRICS = ("uar",)


class StudyDirectory(Workspace):
    """Contains ``study.json``, ``results.csv``, per-run predictions and unfinished runs."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, STUDY)

    def merge_plan(self, requested_plan: Plan) -> Plan:
        """Return ``requested_plan`` merged with the runs already started in this directory."""
        if (manifest := self.read_manifest()) is None:
            return requested_plan
        previous_plan, rows = parse_settings(Plan, manifest), self.read_rows()
        for run_key in rows.keys() - previous_plan.runs:
            raise RunError(
                f"{self.path / RESULTS_FILENAME} has a row that is not in study.json: {run_key}"
            )
        started_runs = {
            run_key
            for run_key in previous_plan.runs
            if run_key in rows or RUN.exists_in(self.get_run_path(run_key))
        }
        return requested_plan.merge_into(previous_plan.select_runs(started_runs), self)

    def get_run_path(self, run_key: RunKey) -> Path:
        """Return the directory of the run with key ``run_key``."""
        return self.get_run_directory(_get_file_stem(run_key))

    def read_rows(self) -> dict[RunKey, dict[str, Any]]:
        """Return the rows of ``results.csv``."""
        if not (path := self.path / RESULTS_FILENAME).exists():
            return {}
        try:
            raw_rows = pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")
            rows = {RunKey.from_row(row): row for row in map(_parse_row, raw_rows)}
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{path} is corrupt ({error})") from error
        if len(rows) < len(raw_rows):
            raise RunError(f"{path} has duplicate rows for a model and seed; delete one")
        return rows

    def find_finished_runs(self) -> set[RunKey]:
        """Return the runs that have a row and, if they belong to a fold, a predictions file."""
        return {
            run_key
            for run_key in self.read_rows()
            if run_key.fold is None or self._get_predictions_path(run_key).exists()
        }

    def read_results_table(self, plan: Plan, metric_columns: list[str]) -> pd.DataFrame:
        """Return the rows in the plan's order; raise ``RunError`` if a column is unusable."""
        table = _build_table(self.read_rows(), plan)
        usable_columns = {*table.select_dtypes("number"), *table.filter(_TEXT_COLUMNS)}
        for column in *_TEXT_COLUMNS, *_COST_COLUMNS, *metric_columns:
            if column not in usable_columns:
                raise RunError(
                    f"{self.path / RESULTS_FILENAME} is corrupt: "
                    f"the column {column} is missing or invalid"
                )
        return table

    def add_result(self, plan: Plan, row: dict[str, Any], predictions: np.ndarray) -> None:
        """Record a finished run. The row is written last, since it marks the run as finished."""
        run_key = RunKey.from_row(row)
        with (
            write_atomically(self._get_predictions_path(run_key)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez_compressed(file, predictions=predictions)
        write_text(
            self.path / RESULTS_FILENAME,
            format_csv(_build_table(self.read_rows() | {run_key: row}, plan)),
        )

    def load_predictions(self, run_key: RunKey, shape: tuple[int, ...]) -> np.ndarray | None:
        """Return a run's predicted values or class indices, or ``None`` if there is no file."""
        if not (path := self._get_predictions_path(run_key)).exists():
            return None
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return arrays["predictions"].reshape(shape)
        except (ValueError, KeyError, EOFError, BadZipFile) as error:
            raise RunError(f"{path} is corrupt ({error}); delete it and its run's row") from error

    def _get_predictions_path(self, run_key: RunKey) -> Path:
        return self.path / _PREDICTIONS_DIRECTORY / f"{_get_file_stem(run_key)}.npz"


def _parse_row(row: dict[str, str]) -> dict[str, Any]:
    """Parse numbers with ``json``, since older pandas versions do not round-trip floats."""
    text_columns = *_TEXT_COLUMNS, "fold"
    return {
        key: cell if key in text_columns else json.loads(cell)
        for key, cell in row.items()
        if cell or not key.endswith(OPTIONAL_METRICS)
    }


def _get_file_stem(run_key: RunKey) -> str:
    fold_suffix = "" if run_key.fold is None else f"-fold{sanitize_filename(run_key.fold)}"
    return f"{sanitize_filename(run_key.model)}-seed{run_key.seed}{fold_suffix}"


def _build_table(rows: dict[RunKey, dict[str, Any]], plan: Plan) -> pd.DataFrame:
    return pd.DataFrame([rows[run_key] for run_key in plan.runs if run_key in rows])
