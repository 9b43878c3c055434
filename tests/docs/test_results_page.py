"""End-to-end tests of ``benchmarks/studies.py``, its result files and the results page."""

import io
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

from kgmsa.experiments.scoring import get_column_name
from kgmsa.experiments.summary import load_summary

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/results.md").read_text("utf-8")
SCRIPT = runpy.run_path(str(ROOT / "benchmarks/studies.py"))
COMMITTED_STUDIES = sorted(file.parent for file in SCRIPT["RESULTS"].glob("*/results.csv"))


def build_page(directory, results):
    """Build only the results page, and return it as text."""
    directory.mkdir()
    (directory / "index.md").write_text(re.sub(r"```\{include\}.*\n```", "", PAGE), "utf-8")
    settings = {
        "extensions": ["myst_parser", "study_tables"],
        "study_results": str(results),
        "suppress_warnings": ["myst.xref_missing"],
    }
    paths, warnings = (directory, None, directory / "out", directory / "trees"), io.StringIO()
    with docutils_namespace():
        Sphinx(*paths, "text", settings, status=None, warning=warnings).build()
    assert warnings.getvalue() == ""
    return (directory / "out/index.txt").read_text("utf-8")


def count_predictions(path):
    with np.load(path) as arrays:
        return len(arrays["predictions"])


def test_page_has_a_directive_for_each_study():
    directive_arguments = " ".join(re.findall(r"^```\{(?:study|searches)\} (.+)", PAGE, re.M))
    assert set(directive_arguments.split()) == set(SCRIPT["STUDIES"])


def test_no_link_target_precedes_a_study():
    # MyST would attach it to the page's first study. Links use the heading's slug instead.
    assert not re.findall(r"^(\(.+\)=)\s+```\{(?:study|searches)\}", PAGE, re.M)


@pytest.mark.parametrize("directory", COMMITTED_STUDIES, ids=lambda path: path.name)
def test_committed_summary_matches_results_csv(directory):
    summary, rows = load_summary(directory), pd.read_csv(directory / "results.csv")
    primary_metric, split = summary.metrics[0], summary.split
    means = {model.name: model.scores[split][primary_metric].mean for model in summary.models}
    rows["weight"] = 1
    if "fold" in rows:  # pooled accuracy weights each fold by its sample count
        stems = (f"{row.model}-seed{row.seed}-fold{row.fold}" for row in rows.itertuples())
        rows["weight"] = [count_predictions(directory / f"predictions/{x}.npz") for x in stems]
    column = get_column_name(split, primary_metric)
    assert means == pytest.approx(
        {name: np.average(x[column], weights=x["weight"]) for name, x in rows.groupby("model")}
    )


def test_study_resumes_from_committed_files_and_is_rendered(docs_directory, monkeypatch):
    run_studies, results, corpora = (
        SCRIPT["run_studies"],
        docs_directory / "results",
        Path("datasets"),
    )
    store = SCRIPT["STORES"]["twitter2019"]
    monkeypatch.setitem(store, "raw", "corpora/twitter2019/raw")
    for seeds in 1, 2:
        study = "twitter2019", "compare", {"models": "mmkt", "seeds": seeds}
        monkeypatch.setitem(SCRIPT["STUDIES"], "twitter2019", study)
        shutil.copytree(store["encoder"], Path("work", store["encoder"]))
        assert run_studies(corpora, Path("work"), ["twitter2019", "mosi"], results) == ["mosi"]
        rows = (results / "twitter2019/results.csv").read_text()
        shutil.rmtree("work")
        if seeds == 1:
            first_rows = rows
    assert rows.startswith(first_rows) and rows.count("\n") == 3

    monkeypatch.syspath_prepend(ROOT / "docs/_ext")
    text = build_page(docs_directory / "site", results)
    assert re.findall("^Study: .*", text, re.M) == ["Study: Twitter2019"]
    assert "Seeds: 0, 1" in " ".join(text.split())
    assert re.search(r"\| mmkt,.*\n?.*published", text)  # the cell may be wrapped
    assert "kgmsa preprocess --dataset twitter2019 --raw corpora/twitter2019/raw " in text
    assert "--data stores/twitter2019 --models mmkt --seeds 2 --out studies/twitter2019\n" in text


def test_search_resumes_from_committed_files_and_is_rendered(docs_directory, monkeypatch):
    name, results = "mmsd2-mmkt-tune", docs_directory / "results"
    store = SCRIPT["STORES"]["twitter2019"]
    monkeypatch.setitem(store, "raw", "corpora/twitter2019/raw")
    journals = []
    for trials in 1, 2:
        search = "twitter2019", "tune", {"model": "mmkt", "trials": trials, "epochs": 1}
        monkeypatch.setitem(SCRIPT["STUDIES"], name, search)
        shutil.copytree(store["encoder"], Path("work", store["encoder"]))
        assert SCRIPT["run_studies"](Path("datasets"), Path("work"), [name], results) == []
        journals.append((results / name / "optuna.log").read_text())
        shutil.rmtree("work")
    assert journals[1].startswith(journals[0])
    scores = pd.read_csv(results / name / "trials.csv")["valid_accuracy"]

    monkeypatch.syspath_prepend(ROOT / "docs/_ext")
    text = build_page(docs_directory / "site", results)
    assert re.search(rf"\| 2 +\| {100 * scores[0]:.1f} +\| {100 * scores.max():.1f} ", text)
    assert "kgmsa tune --data stores/twitter2019 --model mmkt --trials 2 " in text


def test_overview_shows_committed_metrics(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/_ext")
    text = build_page(tmp_path / "site", SCRIPT["RESULTS"])
    first_row = next(line for line in text.splitlines() if line.startswith("| mosi "))
    rows = pd.read_csv(SCRIPT["RESULTS"] / "mosi/results.csv")
    means = rows.groupby("model")[get_column_name("test", "mae")].mean()[["text", "mmkt", "kd-msa"]]
    assert re.findall(r"\| (0\.\d+)", first_row) == [f"{mean:.3f}" for mean in means]
