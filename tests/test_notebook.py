from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa.experiments.runner import Study
from kgmsa.experiments.summary import ModelSummary, Score, Summary
from kgmsa.experiments.tuning import Tuning
from kgmsa.pipeline.evaluation import Evaluation
from kgmsa.pipeline.robustness import Robustness
from kgmsa.runs.predictions import Predictions
from kgmsa.utils.notebook import render_page, render_rows

MARKUP = "\"'><script>x</script><img src=x>&amp; $a$"
TABLE_TAGS = {"div", "p", "b", "br", "span", "table", "thead", "tbody", "tr", "th", "td"}


class ParsedHtml(HTMLParser):
    def __init__(self, document):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(document)
        self.tags = {tag for tag, _ in self.elements}

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def results(demo_store, demo_run):
    """One result of each type, with markup in its texts, ids, class names or paths."""
    path, run = Path(MARKUP), kgmsa.info(demo_run)
    store = kgmsa.Store(demo_store)
    store.name = MARKUP
    robustness = Robustness(pd.DataFrame({"damage": ["none"], "modality": MARKUP, "rate": 0.0}))
    scores = {"valid": {"mae": Score(0.5, None)}}
    model = ModelSummary(MARKUP, "text", MARKUP, [0], scores, {}, {}, "", 2, 1, 1.0)
    summary = Summary(MARKUP, "valid", 4, ["mae"], MARKUP, [model], [], [], [MARKUP], [])
    trials = pd.DataFrame({"state": ["complete"], "valid_mae": 0.5})
    return [
        Predictions(pd.DataFrame({"id": [MARKUP], f"p_{MARKUP}": 0.5}), [MARKUP], [MARKUP]),
        store,
        replace(kgmsa.info(demo_store), path=path, class_counts={"train": {MARKUP: 1}}),
        replace(run, path=path),
        Evaluation({"mae": 0.5}, run, MARKUP, "valid", 4),
        Evaluation({"mae": 0.5}, run, "demo", "valid", 4, robustness=robustness),
        robustness,
        replace(kgmsa.list(), runs=[path]),
        Study(path, trials, summary, {"run": MARKUP}),
        Tuning(path, path, MARKUP, "mae", 0.5, {MARKUP: MARKUP}, trials, {}),
    ]


def test_results_display_user_text_literally(results):
    for result in results:
        parsed = ParsedHtml(result._repr_html_())
        assert parsed.tags <= TABLE_TAGS, type(result)
        assert MARKUP in "".join(parsed.texts), type(result)
        assert all(text == "$" for text in parsed.texts if "$" in text)
        assert "mathjax_ignore" in parsed.elements[0][1]["class"]


def test_pages_display_in_a_sandboxed_frame(demo_run, tmp_path):
    explanation = kgmsa.explain(demo_run, MARKUP, device="cpu")
    report = kgmsa.evaluate(
        demo_run, split="valid", report=tmp_path / "a.html", device="cpu"
    ).report
    for page in explanation, report:
        page = replace(page, about={"run": MARKUP})
        ((tag, attributes),) = ParsedHtml(page._repr_html_()).elements
        assert tag == "iframe" and not attributes["sandbox"]
        assert attributes["srcdoc"] == page.to_html()
        content = ParsedHtml(attributes["srcdoc"])
        assert MARKUP in content.texts and not content.tags & {"script", "img"}


def test_large_results_have_bounded_size():
    table = pd.DataFrame(np.zeros((5000, 100))).assign(id="x")
    table.insert(0, "text", ["$" * 10_000] + [f"row {index}" for index in range(1, 5000)])
    document = Predictions(table, ["error"] * 5000)._repr_html_()
    assert len(document) < 50_000
    assert all(text in document for text in ("row 4999", "5,000 rows × 102", "4,991 more"))
    assert len(render_rows([("name", "x" * 10_000)] * 5000)) < 100_000
    assert "save(path)" in render_page("x" * 4_000_000, "Report")


def test_path_that_is_not_utf8_can_be_stored():
    assert b"a?b" in render_rows([("run", Path("a\udcffb"))]).encode()
