"""Studies with folds, and their runs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa.data import Store
from kgmsa.data.fold_store import select_fold
from kgmsa.data.inputs import fit_modality_statistics
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.experiments import runner
from kgmsa.experiments.bootstrap import compute_difference_interval
from kgmsa.experiments.folds import create_folds
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.metrics import score
from kgmsa.runs.run import Run
from kgmsa.schema import Task
from tests.experiments.models import DOUBLED, FAST_OPTIONS, POOLED
from tests.helpers import CPU_FP32, have_equal_weights, make_demo_records

OPTIONS = {"seeds": 1, "folds": 2, "set": {"encoder.freeze": True}, **FAST_OPTIONS}


@pytest.fixture(scope="module")
def fold_study(tmp_path_factory, demo_store):
    store = shutil.copytree(demo_store, tmp_path_factory.mktemp("folds") / "store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kgmsa.experiments.plot.save_png", lambda figure, path: path.touch())
        study = kgmsa.compare(
            store, [POOLED, DOUBLED], store.parent / "study", keep_runs=True, **OPTIONS
        )
    return store, study


def load_predictions(study_path, pattern):
    paths = sorted(study_path.glob(f"predictions/*{pattern}*"))
    return np.concatenate([np.load(path)["predictions"] for path in paths])


def find_run(study_path, fold):
    return next(study_path.glob(f"runs/*MeanPooling*-fold{fold}"))


def test_summary_metrics_use_out_of_fold_predictions(fold_study):
    store, study = Store(fold_study[0]), fold_study[1]
    assert study.table["fold"].tolist() == ["1", "2", "1", "2"]
    ids = pd.read_csv(study.path / "folds.csv")["id"]
    labels = pd.Series(store.samples.labels[:, 0], store.samples.ids.to_strings())[ids].to_numpy()
    assert ids.is_unique and study.summary.samples == len(ids) == len(store.samples)
    pooled, doubled = (
        load_predictions(study.path, name) for name in ("MeanPooling", "DoubledOutput")
    )
    model = study.summary.models[1]
    assert model.scores["test"]["corr"].mean == score(store.task, labels, doubled)["corr"]
    assert model.scores["valid"]["mae"].mean == study.table["valid_mae"][2:].mean()
    interval = compute_difference_interval(store.task, labels, [pooled], [doubled])["mae"]
    assert (model.differences["mae"].low, model.differences["mae"].high) == interval
    for name in "summary.md", "summary.tex":
        text = (study.path / name).read_text("utf-8")
        assert "out-of-fold predictions of 2-fold cross-validation" in text and "--folds 2" in text
    assert str(kgmsa.info(study.path)) == str(study)


def test_folds_share_tokens_and_encoder_states(fold_study):
    store = Store(fold_study[0])
    stores_and_builders = [(store, store.builder)] + [
        (fold_store := select_fold(store, fold), fold_store.builder)
        for fold in create_folds(store, 2, False)
    ]
    assert (
        len(
            {
                current_store.view_of_states(builder, "encoder")
                for current_store, builder in stores_and_builders
            }
        )
        == 1
    )
    assert len({current_store.views["tokens"] for current_store, _ in stores_and_builders}) == 1
    assert len({current_store.views["words"] for current_store, _ in stores_and_builders}) == 3


def test_context_graphs_use_the_state_of_their_fold(make_store):
    records = [
        replace(record, text=f"good word{index}", context=f"bad word{index}")
        for index, record in enumerate(make_demo_records(12, 4, 4))
    ]
    store = Store(make_store(records).path)
    fold_store = select_fold(store, create_folds(store, 2, False)[0])
    builder = fold_store.builder
    expected = builder.tables(fold_store.samples)["word"].columns["id"]
    assert not np.array_equal(store.tables(store.builder)["word"].columns["id"], expected)
    assert fold_store.add_token_view(builder) != store.views["tokens"]
    assert np.array_equal(fold_store.tables(builder)["word"].columns["id"], expected)
    assert fold_store.view_of_states(builder, "") == store.view_of_states(store.builder, "")


def test_kept_run_uses_its_fold(fold_study, make_store):
    store, study = fold_study
    run, options = find_run(study.path, 2), {"allow_code": True, **CPU_FP32}
    ids = pd.read_csv(study.path / "folds.csv").query("fold == 2")["id"].tolist()
    for data in None, store:
        evaluation = kgmsa.evaluate(run, data, **options)
        assert evaluation.samples == len(ids)
        assert evaluation.metrics["mae"] == study.table["mae"][1]
    assert kgmsa.predict(run, data=store, **options).table["id"].tolist() == ids
    assert "seed 0, fold 2" in str(kgmsa.info(run))
    other_store = make_store(make_demo_records()).path
    with pytest.raises(DataError, match="the run was trained on"):
        kgmsa.evaluate(run, other_store, **options)


def test_interrupted_fold_resumes_with_its_splits(fold_study, tmp_path):
    store_path, study = fold_study
    store, finished_run = Store(store_path), Run(find_run(study.path, 1))

    def interrupt(_row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ExperimentOptions(store, {}, "cpu").train_run(
            finished_run.config, tmp_path, "cpu", interrupt, create_folds(store, 2, False)[0]
        )
    assert not Run(tmp_path).is_finished
    kgmsa.train(store_path, out=tmp_path, resume=True, allow_code=True, device="cpu")
    assert have_equal_weights(tmp_path, finished_run.path)


def test_restart_repeats_only_folds_without_predictions(fold_study, tmp_path, monkeypatch):
    store, study = fold_study
    output_directory = shutil.copytree(
        study.path, tmp_path / "study", ignore=shutil.ignore_patterns("runs")
    )
    next(output_directory.glob("predictions/*DoubledOutput*fold2*")).unlink()
    with pytest.raises(ConfigError, match="--folds"):
        kgmsa.compare(store, [POOLED, DOUBLED], output_directory, **OPTIONS | {"folds": 3})
    updates = []
    restarted = kgmsa.compare(
        store, [POOLED, DOUBLED], output_directory, on_update=updates.append, **OPTIONS
    )
    assert [update.summary.missing for update in updates] == [[f"{DOUBLED}, seed 0, fold 2"], []]
    assert [model.name for model in updates[0].summary.models] == [POOLED]
    assert restarted.summary.models[1].differences == study.summary.models[1].differences

    # No summary exists until one seed has all its folds.
    (output_directory / "summary.json").unlink()
    study.table[:1].to_csv(output_directory / "results.csv", index=False)
    monkeypatch.setattr(runner, "_train_and_score", lambda *_: 1 / 0)
    with pytest.raises(RunError, match="3 run"):
        kgmsa.compare(store, [POOLED, DOUBLED], output_directory, **OPTIONS)
    with pytest.raises(RunError, match="no seed has all its folds"):
        kgmsa.info(output_directory)


def test_held_out_labels_and_texts_do_not_leak_into_training(make_store, tmp_path):
    records = [
        replace(record, fold="ab"[index % 2], text=f"{record.text} word{index}")
        for index, record in enumerate(make_demo_records(24, 4, 4))
    ]
    changed = [
        replace(record, label=5 - 3 * record.label) if record.fold == "a" else record
        for record in records
    ]
    for name, corpus in ("original", records), ("changed", changed):
        store = make_store(corpus, Task()).path
        kgmsa.compare(store, POOLED, tmp_path / name, keep_runs=True, **OPTIONS)
    for fold, is_equal in ("folda", True), ("foldb", False):
        predictions = (load_predictions(tmp_path / name, fold) for name in ("original", "changed"))
        assert np.array_equal(*predictions) == is_equal

    run = Run(find_run(tmp_path / "changed", "a"))
    samples, linker = run.open_training_store().samples, run.builder.linker
    rows = samples.get_split_indices("train")
    assert (rows % 2 == 1).all()
    assert {word for word in linker.vocabulary if "word" in word} == {f"word{row}" for row in rows}
    training_matches = linker.match_words(samples.texts.take(rows).to_strings())
    assert linker.has_same_fitted_state(linker.fit(training_matches, np.arange(len(rows))))
    assert run.builder.inputs == fit_modality_statistics(samples, None) != Store(store).inputs
    assert run.label_scale.mean == samples.labels[rows, 0].mean()


def test_validation_only_folds_read_no_test_label(demo_store, tmp_path, forbid_test_labels):
    study = kgmsa.ablate(demo_store, DOUBLED, tmp_path, validation_only=True, **OPTIONS)
    assert "mae" not in study.table and len(study.table) == 4
    assert study.summary.samples == 64 and "64 non-test samples" in str(study)


def test_format_version_1_study_loads_and_resumes(study_copy, finished_study, demo_store):
    for name, changes in ("study.json", {"format_version": 1}), ("summary.json", {}):
        contents = json.loads((study_copy / name).read_text("utf-8"))
        del contents["folds"]
        (study_copy / name).write_text(json.dumps(contents | changes), "utf-8")
    assert kgmsa.info(study_copy).summary == finished_study.summary
    study = kgmsa.compare(demo_store, [POOLED, DOUBLED], study_copy, seeds=2, **FAST_OPTIONS)
    assert study.table.equals(finished_study.table) and "fold" not in study.table
