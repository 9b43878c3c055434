import dataclasses
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch import nn
from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetModel

import kgmsa
from kgmsa.cli import main
from kgmsa.errors import ConfigError, DataError
from kgmsa.explanations import SplitReport
from kgmsa.models import Model, Output, Wiring
from kgmsa.registry import MODELS
from kgmsa.schema import Record, Task
from tests.helpers import CPU_FP32, make_demo_records

MARKUP = "<script>alert(1)</script> $\\frac{$ 很好 {{ 7 * 7 }} good"
BINARY_TASK = Task(("no", "<b>yes"))


def get_section_ids(page):
    return re.findall(r'<(?:section|div) id="(\w+)"', page)


def assert_safe_html(page):
    """Assert that ``page`` has no unescaped markup, external resources or NaN values."""
    assert "<script" not in page and "<b>yes" not in page
    assert not re.search(r'(href|src)="(?!#|data:)|url\((?!#)|@import', page)
    assert not re.search(r"\bnan\b", re.sub(r'"data:[^"]*"', "", page))


def create_classification_records(**fields):
    return [
        Record(record.id, f"{record.text} {MARKUP}", record.split, int(record.label > 0), **fields)
        for record in make_demo_records(12, 6, 6)
    ]


def test_explain_command_matches_predict(demo_run, demo_store, tmp_path, capsys):
    record = next(
        record
        for record in make_demo_records()[-16:]
        if record.audio is not None and "awful" in record.text
    )
    output_path = tmp_path / "new" / "page.html"
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "explain",
                str(demo_run),
                f"--data={demo_store}",
                f"--id={record.id}",
                f"--out={output_path}",
            ]
        )
    table = kgmsa.predict(demo_run, data=demo_store, **CPU_FP32).table.set_index("id")
    assert f"{table['prediction'][record.id]:+.3f}" in capsys.readouterr().out
    page = output_path.read_text("utf-8")
    assert get_section_ids(page) == ["prediction", "words", "graph", "attention"]
    assert "mmkt on text+audio+vision" in page and "seed 0" in page
    assert f"{abs(record.label):.2f}</b>" in page
    assert_safe_html(page)


def test_kd_msa_page_has_modalities_and_curves(kd_msa_run):
    result = kgmsa.explain(kd_msa_run, text=MARKUP)
    assert list(result.modalities["weight"]) == [1, 0, 0]
    assert list(result.figures) == ["curves.decoders", "curves.encoders"]
    page = result.to_html()
    assert get_section_ids(page) == ["prediction", "words", "modalities", "curves"]
    assert "This sample has no audio and no vision." in page
    assert_safe_html(page)


def test_markup_is_escaped(demo_run):
    page = kgmsa.explain(demo_run, MARKUP).to_html()
    text_html = re.search(r'<p class="text".*?</p>', page, re.S)[0]
    expected = MARKUP.replace("<", "&lt;").replace(">", "&gt;")
    assert re.sub(r"<sup>.*?</sup>|<.*?>", "", text_html) == expected
    assert_safe_html(page)


@pytest.mark.parametrize("text", ["", "🙂", "zzz", "good awful " * 3000], ids=len)
def test_page_size_is_bounded_for_any_text(demo_run, text):
    page = kgmsa.explain(demo_run, text).to_html()
    assert get_section_ids(page)[:2] == ["prediction", "words"] and len(page) < 100_000
    assert_safe_html(page)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"set": ["model.knowledge=none", "model.fusion=concat"]}, ["words"]),
        (
            {"set": ["model.knowledge=GATv2Conv", "encoder.freeze=true"], "modalities": "text"},
            ["words", "graph"],
        ),
        (
            {"model": "kd-msa", "modalities": "audio", "set": ["model.layers=1"]},
            ["modalities", "curves"],
        ),
    ],
)
def test_inapplicable_sections_are_omitted(train_run, demo_store, options, expected):
    record = next(
        record
        for record in make_demo_records()
        if record.audio is not None and "awful" in record.text
    )
    page = kgmsa.explain(train_run(**options), data=demo_store, id=record.id).to_html()
    assert get_section_ids(page) == ["prediction", *expected] and "blue edge" not in page
    assert_safe_html(page)


def test_attention_overlays_preprocessed_image(train_run, make_store, tmp_path):
    config = ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    ResNetModel(config).save_pretrained(model_directory := tmp_path / "resnet")
    ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(model_directory)
    image = Image.new("RGB", (120, 40), "red")
    image.paste("blue", (38, 0, 82, 40))
    image.save(image_path := tmp_path / "a.png")
    store = make_store(
        create_classification_records(image=image_path),
        BINARY_TASK,
        **{"images.model": str(model_directory)},
    ).path

    result = kgmsa.explain(run := train_run(store), "good", image_path)
    assert result.picture.shape == (32, 32, 3) and (result.picture == [0, 0, 255]).all()
    assert list(result.attention["vision"]["column"]) == [0, 1, 0, 1]
    assert len(result.figures["attention.vision"].axes[0].images) == 2
    assert_safe_html(result.to_html())
    page = kgmsa.explain(run, data=store, id=create_classification_records()[0].id).to_html()
    assert "in their grid positions" in page


def test_classification_pages_with_attribute_words(train_run, make_store, tmp_path):
    records = create_classification_records(attributes=("dog", "<script>"))
    unlabeled = dataclasses.replace(records[0], id="new", split="test", label=None)
    store = make_store(records, BINARY_TASK).path
    result = kgmsa.explain(run := train_run(store), data=store, id=records[0].id)
    assert result.label == BINARY_TASK.classes[records[0].label]
    assert list(result.attention["vision"]["word"]) == ["dog", "<script>"]
    assert_safe_html(result.to_html())
    other_store = make_store([*records, unlabeled], BINARY_TASK).path
    assert kgmsa.explain(run, data=other_store, id="new").label is None

    evaluation = kgmsa.evaluate(run, report=tmp_path / "page.html")
    correct_count = np.trace(evaluation.report.confusion)
    assert correct_count / 6 == pytest.approx(evaluation.metrics["accuracy"])
    assert len(evaluation.report.worst) == 6 - correct_count
    page = (tmp_path / "page.html").read_text("utf-8")
    assert get_section_ids(page) == ["metrics", "confusion", "calibration", "errors"]
    assert_safe_html(page)


def test_regression_report_runs_inference_once(demo_run, tmp_path, monkeypatch):
    calls, infer = [], kgmsa.Predictor.infer
    monkeypatch.setattr(kgmsa.Predictor, "infer", lambda *args: calls.append(1) or infer(*args))
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", str(demo_run), "--report", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text("utf-8")
    assert get_section_ids(page) == ["metrics", "scatter", "calibration", "errors"] and calls == [1]
    assert_safe_html(page)


def test_calibration_and_errors_of_three_classes():
    samples = pd.DataFrame(
        [
            ("a", "a", 0.9, 0.1, 0.0),
            ("b", "a", 1.0, 0.0, 0.0),
            ("a", "b", 0.4, 0.55, 0.05),
            ("b", "b", 0.2, 0.55, 0.25),
        ],
        columns=["label", "prediction", "p_a", "p_b", "p_c"],
    )
    report = SplitReport({}, Task(("a", "b", "c")), "en", {}, samples.assign(id="1", text=MARKUP))
    np.testing.assert_allclose(report.calibration, [[0.55, 0.5, 2], [0.95, 0.5, 2]])
    assert report.calibration_error == pytest.approx(0.25)
    assert report.confusion.to_numpy().tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert list(report.worst.index) == [1, 2]
    assert_safe_html(page := report.to_html())
    assert "&lt;script&gt;" in page


def test_invalid_arguments_raise_descriptive_errors(demo_run, demo_store, tmp_path):
    for options in {}, {"data": demo_store}, {"text": "a", "id": "1"}:
        with pytest.raises(ConfigError, match="or --id"):
            kgmsa.explain(demo_run, **options)
    with pytest.raises(DataError, match="no sample 'x'; an example id is 'train-"):
        kgmsa.explain(demo_run, data=demo_store, id="x")
    with pytest.raises(ConfigError, match="is a directory"):
        kgmsa.explain(demo_run, "a", out=tmp_path)
    with pytest.raises(ConfigError, match="is a directory"):
        kgmsa.evaluate(demo_run, report=tmp_path)


def test_evaluate_and_predict_do_not_import_matplotlib():
    program = (
        "import sys, kgmsa; kgmsa.evaluate, kgmsa.predict;"
        "assert not {'matplotlib', 'kgmsa.explanations'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


class MeanOfTokens(Model):
    """A custom model without a knowledge branch, text guidance or KAN layers."""

    def __init__(self, config, spec, encoder):
        super().__init__(config, spec, encoder)
        self.head = nn.Linear(encoder.width, 1)

    def forward(self, batch):
        batch_view = Wiring(batch)
        return Output(
            self.head(batch_view.layout("token").mean(self.sequences(batch_view)["text"]))
        )

    def loss(self, output, targets):
        return (output.scores[:, 0] - targets.label).abs().mean()


def test_custom_model_has_word_attributions(train_run, monkeypatch):
    monkeypatch.setitem(MODELS._components, "mean", MeanOfTokens)
    result = kgmsa.explain(train_run(model="mean"), "a good film")
    assert get_section_ids(result.to_html()) == ["prediction", "words"]
    assert result.words["attribution"].abs().gt(0).all()
