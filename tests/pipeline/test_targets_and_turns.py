"""Evaluation and fine-tuning on tables with targets and context-only turns."""

import pandas as pd
import pytest

import kgmsa
from kgmsa.errors import DataError
from tests.helpers import CPU_FP32

OPTIONS = {"epochs": 1, **CPU_FP32}
TABLE = pd.DataFrame(
    {
        "text": [f"good film {index}" for index in range(16)],
        "target": "film",
        "dialogue": [index // 4 for index in range(16)],
        "turn": [0, 1, 2, 3] * 4,
        "label": ["", "no", "yes", "no"] * 4,
        "split": ["train"] * 8 + ["valid"] * 4 + ["test"] * 4,
    }
)
TRAINING_ROWS = TABLE[:4].drop(columns="split")


@pytest.fixture(scope="module")
def create_store(tmp_path_factory, encoder, toy_knowledge):
    def preprocess_table(table):
        out = tmp_path_factory.mktemp("store")
        columns = {"dialogue": "dialogue", "turn": "turn"}
        return kgmsa.preprocess(
            "table", table, out, encoder=encoder, columns=columns, set=toy_knowledge
        )

    return preprocess_table


@pytest.fixture(scope="module")
def store(create_store):
    return create_store(TABLE)


@pytest.fixture(scope="module")
def run(store, tmp_path_factory):
    return kgmsa.train(store, "text", tmp_path_factory.mktemp("run"), **OPTIONS)


def test_training_text_is_a_duplicate_only_with_its_target(run):
    assert kgmsa.evaluate(run, input=TRAINING_ROWS.assign(target="good")).samples == 3
    with pytest.raises(DataError, match="trained or validated on all"):
        kgmsa.evaluate(run, input=TRAINING_ROWS.assign(target="Film", id=[*"abcd"]))


def test_fine_tuning_on_another_target_keeps_all_samples(run, create_store, tmp_path):
    store = create_store(TABLE.assign(target="good", split=TABLE["split"].to_numpy()[::-1]))
    tuned = kgmsa.train(store, out=tmp_path, set={"init_from": run}, **OPTIONS)
    assert kgmsa.evaluate(tuned).samples == 3


@pytest.mark.parametrize("table", [TABLE, TABLE[12:].drop(columns="split")])
def test_evaluation_accepts_context_only_turns(run, table):
    evaluation = kgmsa.evaluate(run, input=table)
    assert (evaluation.samples, evaluation.metrics) == (3, kgmsa.evaluate(run).metrics)


def test_run_without_context_ignores_context_only_turns(store, tmp_path):
    run = kgmsa.train(store, "text", tmp_path, set={"use_context": False}, **OPTIONS)
    assert kgmsa.evaluate(run, input=TABLE).samples == 3
    assert kgmsa.evaluate(run, input=TABLE[13:][["text", "target", "label"]]).samples == 3
