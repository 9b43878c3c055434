"""Training, inference and explanations on generated samples with a context or a target."""

import numpy as np
import pytest

import kgmsa
from kgmsa import Predictor, Record
from kgmsa.cli import main
from kgmsa.data import Store
from kgmsa.errors import ConfigError
from kgmsa.explanations import draw_graph
from kgmsa.schema import Task
from tests.helpers import CPU_FP32

TASK = Task(classes=("no", "yes"))
SPLITS = ["train"] * 128 + ["valid"] * 16 + ["test"] * 32
SETTINGS = {"encoder.learning_rate": 0.003, "batch_size": 16}


def generate_records(field):
    """Generate identical utterances, whose label depends only on ``field``."""
    rng = np.random.default_rng(0)
    for index, split in enumerate(SPLITS):
        word = ("awful", "superb")[index % 2]
        value = word if field == "target" else [str(rng.choice(["a b", "c", "d e f"])), word]
        yield Record(str(index), "wonderful", split, index % 2, **{field: value})


def train_and_compute_accuracy(store, output_directory, model="mmkt", epochs=4, **settings):
    run = kgmsa.train(
        store, model, out=output_directory, epochs=epochs, set=SETTINGS | settings, **CPU_FP32
    )
    predictions = kgmsa.predict(run.path, data=store).table["prediction"]
    return (predictions == ["no", "yes"] * 16).mean()


def test_label_is_predictable_only_with_target(make_store, tmp_path):
    store = make_store(list(generate_records("target")), TASK).path
    assert train_and_compute_accuracy(store, tmp_path / "with", "text") == 1
    assert (
        train_and_compute_accuracy(store, tmp_path / "without", "text", epochs=1, use_target=False)
        == 0.5
    )
    with pytest.raises(ConfigError, match="use_context=true requires"):
        train_and_compute_accuracy(store, tmp_path / "invalid", use_context=True)
    predictions = Predictor(tmp_path / "with")(text="wonderful", target="superb")
    assert predictions.table["prediction"].tolist() == ["yes"] and not predictions.notes


def test_label_is_predictable_only_with_context(make_store, tmp_path, capsys):
    store = make_store(list(generate_records("context")), TASK).path
    assert Store(store).builder.linker.vocabulary == ("wonderful",)
    run, baseline = tmp_path / "with", tmp_path / "without"
    frozen_settings = {"encoder.freeze": True}
    assert train_and_compute_accuracy(store, run, **frozen_settings) == 1
    assert (
        train_and_compute_accuracy(
            store, baseline, "text", epochs=1, use_context=False, **frozen_settings
        )
        == 0.5
    )

    predictor = Predictor(run)
    assert predictor("wonderful").notes == [
        "predicted without context, which this model was trained with"
    ]
    ignored = Predictor(baseline)(text="wonderful", context="awful")
    assert ignored.notes == [
        "the context of 1 sample(s) is not used: this model was trained without it"
    ]
    with pytest.raises(ConfigError, match="only be used with one sample's text"):
        predictor(["wonderful"], context="awful")

    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["predict", str(run), "--text", "wonderful", "--context", "c", "--context", "superb"])
    expected = predictor([Record("1", "wonderful", context="c\nsuperb")])
    assert capsys.readouterr().out.splitlines() == expected.to_csv().splitlines()

    explanation = kgmsa.explain(run, "wonderful", context=["c <i>", "awful"])
    assert (explanation.text, explanation.context) == ("wonderful", "c <i>\nawful")
    [top] = explanation.top_words(1)
    assert (top["segment"], explanation.context[top["start"] : top["end"]]) == ("context", "awful")
    page = explanation.to_html()
    assert "<h3>Context</h3>" in page and "Knowledge graph of the context" in page
    assert "c <i>" not in page
    legend = draw_graph(Store(store).dataset("train")[0]).axes[0].get_legend()
    assert legend.get_texts()[0].get_text() == "context"
