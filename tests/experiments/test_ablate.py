import json

import pytest
from markdown_it import MarkdownIt

import kgmsa
from kgmsa.errors import ConfigError
from kgmsa.pipeline import experiments
from tests.experiments.models import DOUBLED, FAST_OPTIONS, POOLED

MMKT_VARIANTS = ["mmkt", "MMKT-T", "MMKT-K", "MMKT-KT", "T", "T+A", "T+V", "shuffled lexicon"]
KD_MSA_VARIANTS = ["kd-msa", "w/o TFKE", "w/o KAND", "w/o DWA"]


@pytest.fixture
def plan_ablation(demo_store, monkeypatch):
    """Return a function that returns the plan entries of ``ablate`` without training."""

    class StubRunner:
        def __init__(self, options, plan, *_):
            self.run = lambda: plan.entries

    monkeypatch.setattr(experiments, "Runner", StubRunner)
    return lambda model, **options: kgmsa.ablate(demo_store, model, **options)


@pytest.mark.parametrize(
    "model, options, expected_names",
    [
        ("mmkt", {}, MMKT_VARIANTS),
        ("mmkt", {"suite": ["paper", "modalities"]}, MMKT_VARIANTS),
        ("mmkt", {"modalities": "text,vision"}, [*MMKT_VARIANTS[:5], "shuffled lexicon"]),
        ("mmkt", {"modalities": "text"}, ["mmkt", "MMKT-K", "shuffled lexicon"]),
        ("kd-msa", {}, KD_MSA_VARIANTS),
        ("kd-msa", {"suite": "modalities"}, ["kd-msa", "T", "A", "V", "T+A", "T+V", "A+V"]),
        (POOLED, {"modalities": "text,audio"}, [POOLED, "T", "A"]),
    ],
)
def test_suite_variants_are_filtered_by_modalities(model, options, expected_names, plan_ablation):
    assert list(plan_ablation(model, **options)) == expected_names


def test_kd_msa_ablations_are_cumulative(plan_ablation):
    keys = "model.encoder_block", "model.decoder_block", "model.weights"
    rows = [[entry.settings[key] for key in keys] for entry in plan_ablation("kd-msa").values()]
    assert [row.count("mlp") + row.count("equal") for row in rows] == [0, 1, 2, 3]


def test_mmkt_variants_are_distinct_models(demo_store, small_presets, tmp_path):
    options = {"seeds": 1, "modalities": "text,audio", "set": {"model.channels": 8}, **FAST_OPTIONS}
    table = kgmsa.ablate(demo_store, out=tmp_path, **options).table.set_index("model")
    assert table["mae"].nunique() == len(table) == 6
    parameter_counts = table["parameters"]
    assert (
        parameter_counts["MMKT-KT"]
        < parameter_counts["MMKT-K"]
        < parameter_counts["mmkt"]
        == parameter_counts["shuffled lexicon"]
    )
    assert table["modalities"]["T"] == "text"


def test_model_class_defines_its_ablations(demo_store, tmp_path):
    for _ in "run", "restart":
        study = kgmsa.ablate(demo_store, DOUBLED, tmp_path, seeds=1, **FAST_OPTIONS)
        assert study.table["model"].tolist() == [DOUBLED, "None"]


def test_variant_names_are_escaped_in_markdown_and_latex(demo_store, tmp_path):
    name = r"a|b *c* _d_ [e](f) <b> `g` $h$ ../50% & \input{x}, 0.5"
    suite = tmp_path / "a```\nb.yaml"
    suite.write_text(json.dumps({"ablations": [{"name": name, "settings": {"epochs": 2}}]}))
    study = kgmsa.ablate(demo_store, POOLED, tmp_path / "out", suite=suite, seeds=1, **FAST_OPTIONS)
    assert study.table["model"][1] == name and len(list(study.path.glob("predictions/*"))) == 2

    tokens = MarkdownIt().enable("table").parse((study.path / "summary.md").read_text())
    inlines = [token.children for token in tokens if token.children]
    assert {child.type for children in inlines for child in children} == {"text"}
    assert name in [children[0].content for children in inlines]
    (fence,) = [token for token in tokens if token.type == "fence"]
    assert fence.content.strip() == study.summary.commands[0]

    comments, tables = (study.path / "summary.tex").read_text().split("\n\n", 1)
    assert all(line.startswith("%") for line in comments.splitlines())
    assert r"\$h\$ ../50\% \& \textbackslash{}input\{x\}, 0.5 & " in tables


@pytest.mark.parametrize(
    "text, expected_message",
    [
        (None, "or an existing file, got"),
        ("epochs: 3", "expected only the key 'ablations'"),
        ("ablations: [{name: a}]", "settings"),
        ("ablations: [{name: =1+1, settings: {}}]", "'name' cannot be"),
        ("ablations: [{name: a, settings: {model.k: 1}}]", "a: unknown setting 'model.k'"),
        ("ablations: [{name: mmkt, settings: {epochs: 9}}]", "two different variants"),
        ("ablations: [{name: a, settings: {}}]", "no ablation of mmkt applies"),
        ("ablations: [{name: a, settings: {seed: 5}}]", "seed"),
        ("ablations: [{name: a, settings: {task: classification}}]", "differ in their task"),
    ],
)
def test_invalid_suite_is_rejected(text, expected_message, demo_store, tmp_path):
    if text:
        (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(ConfigError, match=expected_message):
        kgmsa.ablate(demo_store, out=tmp_path / "out", suite=tmp_path / "suite.yaml")
    assert not (tmp_path / "out").exists()
