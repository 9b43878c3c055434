import json
import os
import shutil
import signal
import sys

import optuna
import pandas as pd
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import kgmsa
from kgmsa.errors import ConfigError, KgmsaError, RunError
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.training.step import TrainingStep
from tests.experiments.models import DOUBLED, FAST_OPTIONS, POOLED

SPACE = {"learning_rate": {"low": 1e-4, "high": 0.1, "log": True}, "batch_size": [24, 48]}
SEARCH_OPTIONS = FAST_OPTIONS | {"epochs": 3, "space": SPACE, "trials": 6}


@pytest.fixture(scope="module")
def finished_search(demo_store, tmp_path_factory):
    return kgmsa.tune(demo_store, POOLED, tmp_path_factory.mktemp("search"), **SEARCH_OPTIONS)


def test_best_config_reproduces_best_trial(finished_search, demo_store, tmp_path):
    complete = finished_search.table[finished_search.table["state"] == "complete"]
    assert (
        finished_search.score == complete["valid_mae"].min() < finished_search.table["valid_mae"][0]
    )
    assert finished_search.table["learning_rate"][0] == 1e-3
    run = kgmsa.train(demo_store, out=tmp_path, config=finished_search.config, device="cpu")
    assert run.validation["mae"] == finished_search.score
    assert run.config["learning_rate"] == finished_search.settings["learning_rate"]


def test_info_and_list_find_a_search(finished_search, tmp_path, monkeypatch):
    loaded = kgmsa.info(finished_search.path)
    assert (loaded.score, loaded.settings) == (finished_search.score, finished_search.settings)
    assert str(loaded) == str(finished_search)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_search.path, "studies/custom")
    assert "Studies\n  studies/custom" in str(kgmsa.list())


def test_format_version_1_search_loads(finished_search, tmp_path):
    manifest = shutil.copytree(finished_search.path, tmp_path / "search") / "search.json"
    version_1_manifest = json.loads(manifest.read_text()) | {"format_version": 1}
    del version_1_manifest["tuned"]
    manifest.write_text(json.dumps(version_1_manifest))
    assert kgmsa.info(manifest.parent).score == pytest.approx(finished_search.score)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: "",
        lambda text: text.splitlines()[0],
        lambda text: text.replace("valid_mae", "mae"),
        lambda text: text.replace("batch_size", "size"),
        lambda text: text.replace("complete,", "complete,x"),
        lambda text: text.replace("complete", "pruned"),
    ],
)
def test_corrupt_trials_file_is_reported(corrupt, finished_search, tmp_path):
    path = shutil.copytree(finished_search.path, tmp_path / "search") / "trials.csv"
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(RunError, match=r"trials\.csv is .*corrupt"):
        kgmsa.info(path.parent)


def test_trials_are_pruned_and_stored(finished_search):
    pruned = finished_search.table[finished_search.table["state"] == "pruned"]
    assert len(pruned) and (pruned["epochs_run"] < 3).all()
    storage = JournalStorage(JournalFileBackend(str(finished_search.path / "optuna.log")))
    assert (
        optuna.load_study(study_name="kgmsa", storage=storage).best_value == finished_search.score
    )
    assert not (finished_search.path / "runs").exists()


def test_resumed_search_is_identical_and_reads_no_test_label(
    finished_search, demo_store, tmp_path, monkeypatch, forbid_test_labels
):
    original_step, calls = TrainingStep.step, iter(range(1, 1000))

    def interrupting_step(*arguments):
        if next(calls) == 8:
            signal.raise_signal(signal.SIGINT)
        return original_step(*arguments)

    monkeypatch.setattr(TrainingStep, "step", interrupting_step)
    with pytest.raises(KeyboardInterrupt):
        kgmsa.tune(demo_store, POOLED, tmp_path, **SEARCH_OPTIONS | {"trials": 3})
    assert list(tmp_path.glob("runs/trial-1/checkpoints/step-*"))
    resumed = kgmsa.tune(demo_store, POOLED, tmp_path, **SEARCH_OPTIONS)
    pd.testing.assert_frame_equal(resumed.table, finished_search.table, check_exact=True)
    assert resumed.config.read_text() == finished_search.config.read_text()


def test_restart_ignores_a_stale_lock_and_an_incomplete_record(
    finished_search, demo_store, tmp_path, monkeypatch
):
    journal = shutil.copytree(finished_search.path, tmp_path / "search") / "optuna.log"
    os.truncate(journal, journal.stat().st_size - 20)
    (lock := journal.with_name("optuna.log.lock")).symlink_to("missing/optuna.log")
    monkeypatch.setattr(os, "symlink", lambda *_: pytest.fail("a symbolic link was created"))
    restarted = kgmsa.tune(demo_store, POOLED, journal.parent, **SEARCH_OPTIONS)
    pd.testing.assert_frame_equal(restarted.table, finished_search.table, check_exact=True)
    assert not lock.is_symlink()
    storage = JournalStorage(JournalFileBackend(str(journal)))
    assert (
        len(optuna.load_study(study_name="kgmsa", storage=storage).trials)
        == SEARCH_OPTIONS["trials"]
    )


def test_invalid_combination_fails_only_its_trial(demo_store, tmp_path, monkeypatch):
    resolve_config = ExperimentOptions.resolve_config

    def reject_combination(options, settings):
        if len(settings) == 2:
            raise ConfigError("invalid combination")
        return resolve_config(options, settings)

    monkeypatch.setattr(ExperimentOptions, "resolve_config", reject_combination)
    result = kgmsa.tune(demo_store, POOLED, tmp_path, trials=2, space=SPACE, **FAST_OPTIONS)
    assert result.failures == {"trial 1": "invalid combination"}


def test_correlation_is_maximized_and_explicit_settings_are_not_tuned(demo_store, tmp_path):
    fixed_settings = {"select_by": "corr", "weight_decay": 0.5}
    result = kgmsa.tune(demo_store, DOUBLED, tmp_path, trials=3, set=fixed_settings, **FAST_OPTIONS)
    table = result.table
    assert result.score == table["valid_corr"].max() > table["valid_corr"].min()
    assert list(table)[4:] == ["encoder.learning_rate", "learning_rate", "model.dropout"]


def test_failed_trial_does_not_stop_search(demo_store, tmp_path):
    options = {"space": {"model.raise_in_loss": [True]}, "trials": 3, **FAST_OPTIONS}
    result = kgmsa.tune(demo_store, POOLED, tmp_path / "some", **options)
    assert result.table["state"].tolist() == ["complete", "failed", "failed"]
    assert result.failures["trial 1"] == "ValueError: injected loss error" and result.settings == {}
    with pytest.raises(RunError, match="every trial failed"):
        kgmsa.tune(
            demo_store,
            POOLED,
            tmp_path / "all",
            trials=1,
            set=["model.raise_in_loss=1"],
            **FAST_OPTIONS,
        )


@pytest.mark.parametrize(
    "changes, expected_message",
    [
        ({"epochs": 2}, "different settings"),
        ({"space": {"batch_size": [8]}}, "different space"),
        ({"trials": 0}, "at least 1"),
        ({"space": {}}, "no setting"),
        ({"space": {"seed": [1, 2]}}, "cannot be tuned"),
        ({"space": {"model.k": [1, 2]}}, "unknown setting 'model.k'"),
        ({"space": {"batch_size": 8}}, "needs a list"),
        ({"space": {"warmup": {"low": 0.5}}}, "warmup.high"),
        ({"space": {"warmup": {"low": 0.0, "high": 2.0}}}, "'warmup' cannot be 2.0"),
        ({"space": {"warmup": {"low": 0.0, "high": 1.0, "log": True}}}, "low > 0 if log"),
    ],
)
def test_invalid_or_changed_arguments_are_rejected(
    changes, expected_message, finished_search, demo_store
):
    with pytest.raises(ConfigError, match=expected_message):
        kgmsa.tune(demo_store, POOLED, finished_search.path, **SEARCH_OPTIONS | changes)


def test_missing_optuna_error_includes_install_command(demo_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(KgmsaError, match=r"pip install 'kgmsa\[tune\]'"):
        kgmsa.tune(demo_store)
