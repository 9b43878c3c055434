import json
import shlex
import shutil
import statistics
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa import presets
from kgmsa.cli import main
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.experiments.summary import load_summary
from tests.experiments.models import CRASHING, DOUBLED, FAST_OPTIONS, POOLED
from tests.helpers import CPU_FP32, make_demo_records


def test_result_row_matches_train_and_evaluate(finished_study, demo_store, tmp_path):
    table = pd.read_csv(finished_study.path / "results.csv")
    runs = [[model, seed] for model in (POOLED, DOUBLED) for seed in (0, 1)]
    assert table[["model", "seed"]].to_numpy().tolist() == runs
    run = kgmsa.train(demo_store, DOUBLED, tmp_path, seed=1, **FAST_OPTIONS)
    test_metrics, row = kgmsa.evaluate(run.path, allow_code=True, **CPU_FP32).metrics, table.iloc[3]
    assert row[list(test_metrics)].tolist() == pytest.approx(list(test_metrics.values()), abs=1e-12)
    assert row["valid_mae"] == pytest.approx(run.validation["mae"], abs=1e-12)
    assert row["parameters"] - row["encoder_parameters"] == 32 + 12 + 16 + 1
    assert row["dataset"] == "demo (generated)"
    assert row["modalities"] == "text+audio+vision (features)"


def test_summary_statistics_match_result_rows(finished_study):
    assert load_summary(finished_study.path) == finished_study.summary
    reference, candidate = finished_study.summary.models
    reference_maes, candidate_maes = (
        finished_study.table["mae"][:2].tolist(),
        finished_study.table["mae"][2:].tolist(),
    )
    assert candidate.scores["test"]["mae"].mean == pytest.approx(statistics.mean(candidate_maes))
    assert candidate.scores["test"]["mae"].sd == pytest.approx(statistics.stdev(candidate_maes))
    difference = candidate.differences["mae"]
    assert difference.mean == pytest.approx(
        statistics.mean(candidate_maes) - statistics.mean(reference_maes)
    )
    assert difference.low < difference.mean < difference.high and not reference.differences
    assert (finished_study.path / "summary.png").read_bytes().startswith(b"\x89PNG")
    assert not (finished_study.path / "runs").exists()
    for name in "summary.md", "summary.tex":
        assert f"{statistics.mean(candidate_maes):.3f}" in (finished_study.path / name).read_text()


def test_info_loads_study_only_with_a_finished_run(finished_study, tmp_path):
    loaded = kgmsa.info(finished_study.path)
    assert str(loaded) == str(finished_study) and loaded.table.equals(finished_study.table)
    shutil.copy(finished_study.path / "study.json", tmp_path)
    with pytest.raises(kgmsa.KgmsaError, match="no finished run"):
        kgmsa.info(tmp_path)


def test_models_accept_config_files(demo_store, tmp_path):
    files = {
        tmp_path / "search/best.yaml": f"model: {POOLED}\nlearning_rate: 0.01\nseed: 7\nepochs: 9",
        tmp_path / "Custom.YML": f"model: {{name: '{POOLED}', dropout: 0.3}}",
    }
    for file, text in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    study = kgmsa.compare(demo_store, list(files), tmp_path / "study", seeds=1, **FAST_OPTIONS)
    assert study.table[["model", "seed"]].to_numpy().tolist() == [["search", 0], ["Custom", 0]]
    for row, overrides in enumerate([{"learning_rate": 0.01}, {"model.dropout": 0.3}]):
        run = kgmsa.train(demo_store, POOLED, tmp_path / f"run{row}", set=overrides, **FAST_OPTIONS)
        assert study.table["valid_mae"][row] == pytest.approx(run.validation["mae"], abs=1e-12)


def test_model_file_sets_runtime_options(demo_store, tmp_path, monkeypatch):
    (subdirectory := tmp_path / "search/subdirectory").mkdir(parents=True)
    (subdirectory.parent / "best.yaml").write_text(f"model: {POOLED}\ncheckpoint_minutes: 1")
    monkeypatch.chdir(subdirectory)
    study = kgmsa.compare(
        demo_store, "../best.yaml", "study", seeds=1, keep_runs=True, **FAST_OPTIONS
    )
    (run,) = (study.path / "runs").iterdir()
    assert study.table["model"][0] == "search" and kgmsa.info(run).config["checkpoint_minutes"] == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("text.yaml", "model: mmkt", "contains a duplicate"),
        ("custom.yaml", "epoch: 1", "custom.yaml: .*epoch"),
        ("=1+1.yaml", "model: mmkt", "name"),
        ("kd-msa.yaml", "epochs: 1", "kd-msa.yaml: model.name is missing"),
    ],
)
def test_invalid_model_file_is_rejected_before_training(name, text, message, demo_store, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        kgmsa.compare(demo_store, ["text", tmp_path / name], tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_recorded_command_inlines_config_file(demo_store, tmp_path):
    (config := tmp_path / "custom.yaml").write_text("model: mmkt\nlearning_rate: 1.0e-5\nseed: 4\n")
    out, overrides = tmp_path / "it's $(name)", {"transforms": [{"name": "temporal-edges"}]}
    options = {"config": config, "set": overrides, "modalities": ["text", "audio"], **FAST_OPTIONS}
    study = kgmsa.compare(demo_store, POOLED, out, seeds=1, keep_runs=True, **options)
    config.unlink()
    (command,), (run,) = study.summary.commands, (out / "runs").iterdir()
    assert kgmsa.info(run).config["seed"] == 4 and study.summary.models[0].seeds == [4]
    with pytest.raises(SystemExit) as exit_info:
        main(shlex.split(command)[1:])
    assert exit_info.value.code == 0 and load_summary(out) == study.summary and run.exists()
    assert study.summary.models[0].scores["test"]["mae"].sd is None and "±" not in str(study)


def test_validation_only_reads_no_test_label(demo_store, tmp_path, forbid_test_labels):
    models, options = (
        [POOLED, DOUBLED],
        {"seeds": 1, "set": {"task": "classification"}, **FAST_OPTIONS},
    )
    study = kgmsa.compare(demo_store, models, tmp_path / "a", validation_only=True, **options)
    assert "valid_accuracy" in study.table and "accuracy" not in study.table
    assert study.summary.models[1].differences and "16 validation samples" in str(study)
    with pytest.raises(pytest.fail.Exception):
        kgmsa.compare(demo_store, models, tmp_path / "b", **options)


def test_published_scores_are_omitted_if_validation_only(demo_store, tmp_path, monkeypatch):
    monkeypatch.setattr(presets, "get_published_scores", lambda *_: {"mae": 0.123, "recall": 0.5})
    test_study = kgmsa.compare(demo_store, POOLED, tmp_path / "a", seeds=1, **FAST_OPTIONS)
    (line,) = [line for line in str(test_study).splitlines() if "0.123" in line]
    assert line.split() == [f"{POOLED},", "published", "all", "0.123"]
    validation_study = kgmsa.compare(
        demo_store, POOLED, tmp_path / "b", seeds=1, validation_only=True, **FAST_OPTIONS
    )
    assert "ublished" not in str(validation_study)


def test_failed_run_does_not_stop_other_runs(demo_store, tmp_path, capsys):
    arguments = f"--data {demo_store} --out {tmp_path} --seeds 1 --epochs 1".split()
    with pytest.raises(SystemExit) as exit_info:
        main(["compare", "--models", f"{POOLED},{CRASHING},{DOUBLED}", *arguments])
    stdout, stderr = capsys.readouterr()
    assert exit_info.value.code == 1 and "Traceback" not in stderr
    assert stderr.splitlines()[-1].startswith(f"error: 1 run(s) failed ({CRASHING}, seed 0)")
    dry_run_warning = f"warning: {CRASHING}: ZeroDivisionError: injected forward error"
    assert stderr.index(dry_run_warning) < stderr.index("run 1 of 3")
    assert f"warning: {CRASHING}, seed 0 failed: ZeroDivisionError" in stderr
    assert f"Excluded unfinished or failed runs: {CRASHING}, seed 0" in stdout
    assert pd.read_csv(tmp_path / "results.csv")["model"].tolist() == [POOLED, DOUBLED]
    assert "ZeroDivisionError: injected forward error" in (tmp_path / "failures.log").read_text()
    assert not kgmsa.compare(demo_store, [POOLED, DOUBLED], tmp_path, seeds=1, epochs=1).failures
    assert not load_summary(tmp_path).missing


def test_crash_of_every_model_keeps_its_exception_type(demo_store, tmp_path):
    with pytest.raises(ZeroDivisionError, match="injected forward error") as exc_info:
        kgmsa.compare(demo_store, CRASHING, tmp_path / "out")
    assert f"in the dry run of {CRASHING}" in exc_info.value.__notes__
    assert not list(tmp_path.iterdir())


def test_predictions_of_another_length_are_reported(study_copy, demo_store):
    path = next(study_copy.glob("predictions/*"))
    np.savez(path, predictions=np.zeros(3))
    with pytest.raises(RunError, match=f"{path.name} is corrupt"):
        kgmsa.compare(demo_store, [POOLED, DOUBLED], study_copy, seeds=2, **FAST_OPTIONS)


def test_all_runs_failing_raises_and_allows_retry(demo_store, tmp_path):
    with pytest.raises(RunError, match=r"2 run\(s\) failed"):
        kgmsa.compare(
            demo_store, POOLED, tmp_path, seeds=2, set=["model.raise_in_loss=true"], **FAST_OPTIONS
        )
    assert not kgmsa.compare(demo_store, POOLED, tmp_path, seeds=1, **FAST_OPTIONS).failures


@pytest.mark.parametrize(
    "arguments, expected_message",
    [
        ({"models": "mmkt,bert"}, "bert: unknown model"),
        ({"models": "mmkt,mmkt"}, "unique names"),
        ({"models": "mmkt,"}, "non-empty names"),
        ({"seeds": 0}, "at least 1"),
        ({"seed": 2**32 - 1}, "'seed' cannot be"),
        ({"set": ["model.k=2"]}, "mmkt: unknown setting 'model.k'"),
        ({"modalities": "audio"}, "mmkt: MMKT needs text"),
        ({"device": "tpu"}, "not available"),
    ],
)
def test_invalid_argument_is_rejected_before_writing(
    arguments, expected_message, demo_store, tmp_path
):
    with pytest.raises(ConfigError, match=expected_message):
        kgmsa.compare(demo_store, out=tmp_path / "out", **{"models": "kd-msa,mmkt"} | arguments)
    assert not list(tmp_path.iterdir())


def test_unlabeled_test_split_is_rejected(make_store, tmp_path):
    records = [
        replace(record, label=None) if record.split == "test" else record
        for record in make_demo_records(8, 4, 4)
    ]
    with pytest.raises(DataError, match="--validation-only"):
        kgmsa.compare(make_store(records).path, POOLED, tmp_path)


def test_unrelated_directory_and_torchrun_are_rejected(demo_store, tmp_path, monkeypatch):
    (tmp_path / "results.csv").write_text("user data")
    with pytest.raises(RunError, match="is not a kgmsa study"):
        kgmsa.compare(demo_store, POOLED, tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="without torchrun, and use --jobs"):
        kgmsa.compare(demo_store, POOLED, tmp_path / "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user data"]


def test_study_files_contain_no_sample_data_or_store_path(finished_study, demo_store):
    for file in (finished_study.path / "predictions").iterdir():
        with np.load(file) as arrays:
            assert {name: array.shape for name, array in arrays.items()} == {"predictions": (16,)}
    plan = json.loads((finished_study.path / "study.json").read_text())
    assert str(demo_store) not in json.dumps(plan["data"])
