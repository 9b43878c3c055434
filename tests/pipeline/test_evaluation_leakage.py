"""Evaluation excludes a run's training samples by content, not by row number."""

import shutil

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa.datasets.table import Table
from kgmsa.errors import ConfigError, DataError
from kgmsa.runs.run import Run
from tests.helpers import CPU_FP32

SPLITS = ["train"] * 6 + ["valid"] * 2 + ["test"] * 2
CLASSES = {"reader.classes": "no, yes"}


@pytest.fixture
def create_store(tmp_path_factory, encoder, toy_knowledge):
    def preprocess_table(table, dataset="table", **options):
        out, settings = tmp_path_factory.mktemp("store"), toy_knowledge | CLASSES
        return kgmsa.preprocess(dataset, table, out, encoder=encoder, set=settings, **options).path

    return preprocess_table


def build_table(column, seed):
    frames = np.random.default_rng(seed).random((10, 3, 4))
    cells = {
        "text": [f"trip {seed} {index}" for index in range(10)],
        "audio_features": list(frames),
    }
    return pd.DataFrame({column: cells[column], "label": ["no", "yes"] * 5, "split": SPLITS})


@pytest.mark.parametrize("column", ["text", "audio_features"])
def test_training_samples_are_excluded_at_any_row_index(column, create_store, tmp_path, capsys):
    training_table = build_table(column, 0)
    options = {"modalities": column.removesuffix("_features"), "epochs": 1, **CPU_FP32}
    run = kgmsa.train(create_store(training_table), "concat", tmp_path, **options).path

    def evaluate_table(table, split="test"):
        return kgmsa.evaluate(run, create_store(table.assign(split=split)), split, **CPU_FP32)

    shifted = evaluate_table(training_table[1:])
    assert "excluding 7 of the 9 samples" in capsys.readouterr().err
    assert (shifted.samples, shifted.metrics) == (2, kgmsa.evaluate(run, **CPU_FP32).metrics)
    assert evaluate_table(training_table[1:], "valid").samples == 4
    assert evaluate_table(build_table(column, 1)).samples == 10
    with pytest.raises(DataError, match="trained or validated on all of the 7 samples"):
        evaluate_table(training_table[1:8])


def test_run_without_sample_keys_matches_by_row_number(create_store, tmp_path):
    table = build_table("audio_features", 0)
    run = kgmsa.train(create_store(table), "concat", tmp_path, modalities="audio", epochs=1).path
    shutil.rmtree(run / "sample_keys")
    shutil.rmtree(Run(run).open_training_store().path)
    with pytest.raises(DataError, match="was trained on 6 of the 10 samples"):
        kgmsa.evaluate(run, create_store(table.assign(split="test")))


class CustomTable(Table):
    """A user's subclass."""


@pytest.mark.parametrize("dataset", ["table", f"{__name__}:CustomTable"])
def test_near_duplicates_are_excluded(dataset, create_store, tmp_path):
    table = build_table("text", 0)
    store = create_store(
        table.rename(columns={"text": "review"}), dataset, columns={"text": "review"}
    )
    run = kgmsa.train(store, "concat", tmp_path, epochs=1).path
    shutil.rmtree(store)
    texts = "RT @a: " + table["text"].str.upper().str.replace(" ", "  ") + "! https://t.co/x"
    other_store = create_store(table.assign(text=texts, split="test"))
    result = kgmsa.evaluate(run, other_store)
    assert (result.samples, result.excluded_count) == (2, 8)
    assert "2 samples (8 duplicates excluded)" in str(result)
    assert len(kgmsa.predict(run, input=pd.DataFrame({"review": ["fine"]})).table) == 1
    with pytest.raises(ConfigError, match="--robustness"):
        kgmsa.evaluate(run, other_store, out=tmp_path / "unused")


def test_text_or_media_identifies_a_sample_unless_the_text_is_scripted(create_store, tmp_path):
    table = build_table("audio_features", 0).assign(text=["script"] * 4 + list("abcdef"))
    run = kgmsa.train(create_store(table), "concat", tmp_path, epochs=1).path
    other_table = build_table("audio_features", 1).assign(id=list("klmnopqrst"), split="test")
    other_table["text"] = ["script", "script", "a", *"tuvwxyz"]
    other_table["audio_features"] = [*other_table["audio_features"][:9], table["audio_features"][0]]
    assert kgmsa.evaluate(run, create_store(other_table)).excluded_count == 2


@pytest.mark.parametrize(
    "labels, settings, message",
    [
        (["no", "yes"] * 3 + ["no"] * 4, {}, "valid split have the class 'no'"),
        ([-0.5, 1] * 3 + [1, 2] * 2, {"task": "classification"}, "the class 'positive'"),
    ],
)
def test_training_rejects_one_class_validation(
    labels, settings, message, tmp_path, encoder, toy_knowledge
):
    table = build_table("text", 0).assign(label=labels)
    options = toy_knowledge | (CLASSES if "no" in labels else {})
    summary = kgmsa.preprocess("table", table, tmp_path / "store", encoder=encoder, set=options)
    assert (message in str(summary)) == (not settings)
    with pytest.raises(DataError, match=message):
        kgmsa.train(summary.path, "concat", tmp_path / "run", set=settings)
    assert not (tmp_path / "run").exists()


def test_summary_counts_classes_by_split(create_store):
    summary = kgmsa.info(
        create_store(build_table("text", 0).assign(label=["no", "yes"] * 4 + ["no", ""]))
    )
    assert summary.class_counts == {
        "train": {"no": 3, "yes": 3},
        "valid": {"no": 1, "yes": 1},
        "test": {"no": 1, "yes": 0},
    }
    assert "no (1), yes (0)" in str(summary)
