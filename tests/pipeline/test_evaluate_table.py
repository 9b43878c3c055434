import json

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa.cli import main
from kgmsa.errors import BadRowsError, ConfigError, DataError
from tests.helpers import CPU_FP32, make_demo_records

WORDS = "good", "bad", "great", "film", "awful", "the", "very"


def build_table(seed, row_count=20):
    generator = np.random.default_rng(seed)
    texts = [" ".join(generator.choice(WORDS, 9)) for _ in range(row_count)]
    return pd.DataFrame({"review": texts, "mood": ["no", "yes"] * (row_count // 2)})


@pytest.fixture(scope="module")
def create_store(tmp_path_factory, encoder, toy_knowledge):
    def preprocess_table(table):
        settings = toy_knowledge | {"reader.classes": "no,yes"}
        columns, out = {"text": "review", "label": "mood"}, tmp_path_factory.mktemp("store")
        return kgmsa.preprocess("table", table, out, encoder=encoder, columns=columns, set=settings)

    return preprocess_table


TRAINING_TABLE = build_table(0).assign(split=["train"] * 12 + ["valid"] * 4 + ["test"] * 4)


@pytest.fixture(scope="module")
def run(create_store, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return kgmsa.train(create_store(TRAINING_TABLE), "text", out, epochs=1, **CPU_FP32)


@pytest.mark.parametrize("seed", [1, 2])
def test_table_evaluation_matches_store_evaluation(run, create_store, seed):
    duplicates = TRAINING_TABLE[10:15].assign(review=lambda table: table["review"].str.upper())
    table = pd.concat([build_table(seed), duplicates]).assign(split="test")
    expected = kgmsa.evaluate(run, create_store(table))
    actual = kgmsa.evaluate(run, input=table.drop(columns="split"))
    assert (actual.metrics, actual.samples, actual.excluded_count) == (expected.metrics, 20, 5)


def test_split_column_selects_rows_and_training_rows_are_rejected(run):
    for split in "valid", "test":
        expected = kgmsa.evaluate(run, split=split).metrics
        assert kgmsa.evaluate(run, split=split, input=TRAINING_TABLE).metrics == expected
    with pytest.raises(DataError, match="was trained on 12 of the 20 samples"):
        kgmsa.evaluate(run, input=TRAINING_TABLE, columns={"split": None})


def test_cli_reads_table_options(run, tmp_path, capsys):
    table, path = build_table(1), tmp_path / "table.csv"
    saved = table.assign(mood=table["mood"].str.upper())
    saved.loc[20] = "the film", "maybe"
    saved.to_csv(path, sep=";", header=False, index=False)
    options = "--no-header --column text=1 --column label=2 --skip-bad-rows --json --report"
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", str(run.path), "--input", str(path), *options.split(), f"{path}.html"])
    output = capsys.readouterr()
    assert "'maybe'; the run expects one of no, yes" in output.err
    assert json.loads(output.out) == kgmsa.evaluate(run, input=table).metrics


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": build_table(1).assign(mood="")}, BadRowsError, "the label is empty"),
        ({"input": build_table(1).assign(mood="x"), "skip_bad_rows": True}, DataError, "no samp"),
        ({"input": build_table(1)[["review"]]}, DataError, "--column label="),
        ({"input": build_table(1), "split": "train"}, ConfigError, "no split column"),
        ({"input": build_table(1).assign(split="train")}, DataError, "test split .* is empty"),
        ({"input": build_table(1), "data": "store"}, ConfigError, "not both"),
        ({"input": ["a text"]}, DataError, "input must be"),
        ({"encoding": "utf-8"}, ConfigError, "only be used with --input"),
    ],
)
def test_invalid_input_is_rejected(run, arguments, error, message):
    with pytest.raises(error, match=message):
        kgmsa.evaluate(run, **arguments)


def test_regression_table_with_features_matches_store_evaluation(demo_run):
    rows = [
        {"id": record.id, "text": record.text, "label": record.label}
        | {"audio_features": record.audio, "vision_features": record.vision}
        for record in make_demo_records()
        if record.split == "test"
    ]
    assert kgmsa.evaluate(demo_run, input=rows).metrics == kgmsa.evaluate(demo_run).metrics
    with pytest.raises(BadRowsError, match="'5'; the run expects scores from -3 to 3"):
        kgmsa.evaluate(demo_run, input=[rows[0] | {"label": 5}])


def test_sign_classifier_accepts_scores_and_class_names(demo_store, tmp_path):
    run = kgmsa.train(demo_store, "text", tmp_path, epochs=1, set={"task": "classification"})
    table = pd.DataFrame({"text": ["bad film", "the film", "good film"], "label": [-1.5, 0, 2]})
    named = table.assign(label=["negative", "neutral", "positive"])
    assert kgmsa.evaluate(run, input=table).metrics == kgmsa.evaluate(run, input=named).metrics
