import os
import shutil
import signal
from dataclasses import replace

import pandas as pd
import pytest
from filelock import FileLock

import kgmsa
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.experiments.options import compute_data_identity
from kgmsa.experiments.study_directory import StudyDirectory
from kgmsa.runs import configuration
from kgmsa.training.step import TrainingStep
from tests.experiments.models import DOUBLED, FAST_OPTIONS, POOLED
from tests.file_limits import limit_file_size
from tests.forkserver import run_program
from tests.helpers import SMALL_DEMO, make_demo_records

MODEL_NAMES = [POOLED, DOUBLED]
#: Kills itself in the second epoch of its second run.
KILLED_SCRIPT = f"""
import itertools, os, signal, sys
import kgmsa
from kgmsa.training.step import TrainingStep

step, calls = TrainingStep.step, itertools.count(1)
TrainingStep.step = lambda *arguments: (
    os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 8 else step(*arguments)
)
options = {FAST_OPTIONS | {"epochs": 2, "set": ["checkpoint_minutes=0"]}}
kgmsa.compare(sys.argv[1], {MODEL_NAMES}, sys.argv[2], seeds=2, **options)
"""


@pytest.fixture
def step_counter(monkeypatch):
    """Count optimizer steps, and send SIGINT in step number ``interrupt_at``."""
    original_step = TrainingStep.step

    def step(*arguments):
        step.call_count += 1
        if step.call_count == step.interrupt_at:
            os.kill(os.getpid(), signal.SIGINT)
        return original_step(*arguments)

    step.call_count = step.interrupt_at = 0
    monkeypatch.setattr(TrainingStep, "step", step)
    return step


def assert_equal_except_time(actual, expected):
    tables = (pd.read_csv(study.path / "results.csv", dtype=str) for study in (actual, expected))
    pd.testing.assert_frame_equal(*(table.drop(columns="train_seconds") for table in tables))
    actual_models, expected_models = (
        [replace(model, train_seconds=0) for model in study.summary.models]
        for study in (actual, expected)
    )
    assert actual_models == expected_models


def test_killed_study_resumes_to_identical_results(demo_store, tmp_path, step_counter):
    out = tmp_path / "killed"
    assert run_program(KILLED_SCRIPT, demo_store, out) == -signal.SIGKILL
    assert len(pd.read_csv(out / "results.csv")) == 1
    options = FAST_OPTIONS | {"epochs": 2, "seeds": 2}
    restarted = kgmsa.compare(demo_store, MODEL_NAMES, out, **options)
    assert step_counter.call_count == 1 + 4 + 4
    assert_equal_except_time(
        restarted, kgmsa.compare(demo_store, MODEL_NAMES, tmp_path / "a", **options)
    )


@pytest.mark.parametrize("step", [3, 4], ids=["mid_run", "last_step"])
def test_sigint_stops_study_without_recording_failure(
    step, finished_study, demo_store, tmp_path, step_counter
):
    step_counter.interrupt_at = step
    with pytest.raises(KeyboardInterrupt):
        kgmsa.compare(demo_store, MODEL_NAMES, tmp_path, seeds=2, **FAST_OPTIONS)
    assert step_counter.call_count == step and not (tmp_path / "failures.log").exists()
    with pytest.raises(ConfigError, match="learning_rate was"):
        kgmsa.compare(demo_store, DOUBLED, tmp_path, set=["learning_rate=0.1"], **FAST_OPTIONS)
    options = {"seeds": 2, "set": ["checkpoint_minutes=1"], **FAST_OPTIONS}
    assert_equal_except_time(
        kgmsa.compare(demo_store, MODEL_NAMES, tmp_path, **options), finished_study
    )
    assert step_counter.call_count == 8


def test_copied_study_accepts_more_models_and_seeds(
    finished_study, demo_store, tmp_path, step_counter
):
    original_path = kgmsa.compare(
        demo_store, POOLED, tmp_path / "original", seeds=2, **FAST_OPTIONS
    ).path
    out = shutil.copytree(
        original_path, tmp_path / "copy", ignore=shutil.ignore_patterns("summary.*")
    )
    moved_store = shutil.copytree(demo_store, tmp_path / "store")
    partial_summary = kgmsa.compare(moved_store, DOUBLED, out, seeds=1, **FAST_OPTIONS).summary
    assert [model.seeds for model in partial_summary.models] == [[0, 1], [0]]
    assert partial_summary.reference == POOLED and len(partial_summary.commands) == 2
    full_study = kgmsa.compare(moved_store, MODEL_NAMES, out, seeds=2, **FAST_OPTIONS)
    assert_equal_except_time(full_study, finished_study)
    assert step_counter.call_count == 8 and len(full_study.summary.commands) == 1
    assert (
        kgmsa.compare(
            moved_store, MODEL_NAMES[::-1], out, seeds=1, **FAST_OPTIONS
        ).summary.reference
        == DOUBLED
    )


def test_result_row_marks_run_as_finished(finished_study, study_copy, demo_store, step_counter):
    *remaining_lines, _ = (study_copy / "results.csv").read_text().splitlines(keepends=True)
    (study_copy / "results.csv").write_text("".join(remaining_lines))
    options = {"seeds": 2, **FAST_OPTIONS}
    assert_equal_except_time(
        kgmsa.compare(demo_store, MODEL_NAMES, study_copy, **options), finished_study
    )
    shutil.rmtree(study_copy / "predictions")
    assert "(predictions missing)" in str(
        kgmsa.compare(demo_store, MODEL_NAMES, study_copy, **options)
    )
    assert step_counter.call_count == 2


@pytest.mark.parametrize(
    "changes, expected_message",
    [
        ({"epochs": 2}, "epochs was 1, now 2"),
        ({"epochs": 2, "models": "mmkt"}, "epochs was 1, now 2"),
        ({"validation_only": True}, "--validation-only was False"),
    ],
)
def test_changed_settings_are_rejected(
    changes, expected_message, finished_study, study_copy, demo_store
):
    with pytest.raises(ConfigError, match=expected_message):
        kgmsa.compare(
            demo_store, out=study_copy, **{"models": MODEL_NAMES} | FAST_OPTIONS | changes
        )
    for name in "study.json", "results.csv":
        assert (study_copy / name).read_bytes() == (finished_study.path / name).read_bytes()


def test_changed_preset_or_dataset_is_rejected(study_copy, demo_store, make_store, monkeypatch):
    with pytest.raises(ConfigError, match="different data"):
        kgmsa.compare(
            make_store(make_demo_records(8, 4, 4)).path, MODEL_NAMES, study_copy, **FAST_OPTIONS
        )
    monkeypatch.setattr(configuration, "load_preset", lambda *_: {"batch_size": 7})
    with pytest.raises(ConfigError, match="batch_size was 32, now 7"):
        kgmsa.compare(demo_store, MODEL_NAMES, study_copy, **FAST_OPTIONS)


def test_store_modified_during_study_is_rejected(demo_store, encoder, toy_knowledge, tmp_path):
    store, out = shutil.copytree(demo_store, tmp_path / "store"), tmp_path / "study"

    def preprocess_again(_):
        overrides = SMALL_DEMO | toy_knowledge | {"cleaning.drop_hashtags": True}
        kgmsa.preprocess("demo", out=store, encoder=encoder, set=overrides)

    with pytest.raises(DataError, match="modified by preprocess"):
        kgmsa.compare(store, POOLED, out, on_update=preprocess_again, **FAST_OPTIONS)
    with pytest.raises(ConfigError, match="drop_hashtags was False, now True"):
        kgmsa.compare(store, POOLED, out, **FAST_OPTIONS)


def test_data_identity_ignores_extracted_feature_rounding(demo_store):
    def compute_identity(fingerprint, files):
        store = kgmsa.Store(demo_store)
        store.inputs["vision"] = replace(store.inputs["vision"], recipe={"grid": 2})
        store.fingerprint = fingerprint
        store.manifest = replace(store.manifest, origin=replace(store.manifest.origin, files=files))
        return compute_data_identity(store)

    assert compute_identity("original", {"a.jpg": "1"}) == compute_identity("copy", {"a.jpg": "1"})
    assert compute_identity("original", {"a.jpg": "1"}) != compute_identity(
        "original", {"a.jpg": "2"}
    )


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text + text.splitlines()[-1],
        lambda text: text[:-60],
        lambda text: text.replace(f"{DOUBLED},1,", "other,1,"),
        lambda text: text.replace("valid_mae", "other"),
        lambda text: "",
    ],
)
def test_corrupt_results_file_is_reported_and_unmodified(corrupt, study_copy, demo_store):
    table = study_copy / "results.csv"
    table.write_text(corrupt_text := corrupt(table.read_text()))
    with pytest.raises(RunError, match=r"results\.csv"):
        kgmsa.compare(demo_store, MODEL_NAMES, study_copy, seeds=2, **FAST_OPTIONS)
    assert table.read_text() == corrupt_text


def test_full_disk_keeps_the_table_and_the_trained_run(
    finished_study, study_copy, demo_store, monkeypatch, step_counter
):
    table = study_copy / "results.csv"
    table.write_text(rows := "".join(table.read_text().splitlines(keepends=True)[:-1]))
    add_result = StudyDirectory.add_result

    def add_on_full_disk(*arguments):
        with limit_file_size(len(rows)):
            add_result(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"too large.*results\.csv"):
        patch.setattr(StudyDirectory, "add_result", add_on_full_disk)
        kgmsa.compare(demo_store, MODEL_NAMES, study_copy, seeds=2, **FAST_OPTIONS)
    assert table.read_text() == rows
    restarted = kgmsa.compare(demo_store, MODEL_NAMES, study_copy, seeds=2, **FAST_OPTIONS)
    assert_equal_except_time(restarted, finished_study)
    assert step_counter.call_count == 2


def test_locked_study_is_rejected(study_copy, demo_store):
    with FileLock(study_copy / ".lock"), pytest.raises(RunError, match="another process"):
        kgmsa.compare(demo_store, MODEL_NAMES, study_copy, seeds=2, **FAST_OPTIONS)
