"""Every registered model, trained on generated data with the tiny encoder."""

import dataclasses
from functools import cache

import numpy as np
import pytest

import kgmsa
from kgmsa import Record
from kgmsa.errors import ConfigError
from kgmsa.registry import MODELS
from kgmsa.schema import MODALITIES
from tests.helpers import CPU_FP32, make_demo_records

SPLIT_SIZES = 384, 128, 1
#: The tiny encoder starts from random weights, and the runs are short.
SHORT_RUN_SETTINGS = {"epochs": 3, "learning_rate": 2e-3, "encoder.learning_rate": 2e-3}
#: The other models train at their default sizes.
MODEL_SIZES = {
    "kd-msa": {"channels": 32, "heads": 2, "layers": 2, "kan_channels": 16, "fusion_channels": 64},
    "hetero-gnn": {"channels": 32, "heads": 1},
    "misa": {"channels": 32, "lstm_channels": 16, "lstm_layers": 1},
    "mfm": {
        "lstm_channels": [32, 32, 32],
        "memory_channels": 32,
        "private_latent_channels": [8, 8, 8],
        "private_factor_channels": [8, 8, 8],
    },
    "hfm": {"lstm_channels": 32},
    "tcmcl": {"length": 20},
    "mult": {"cross_layers": 2, "self_layers": 1},
    "bbfn": {"channels": 16, "heads": 2, "layers": 2},
    "cube-mlp": {"length": 48, "channels": 64, "gru_layers": 1, "blocks": [[24, 64], [10, 32]]},
    "almt": {"channels": 32, "heads": 2, "head_channels": 16, "scales": 2},
}
#: A tanh pooler on the tiny encoder, and Self-MM's small LSTMs, are slow to start.
MODEL_RUN_SETTINGS = {
    "self-mm": {"learning_rate": 5e-3, "epochs": 6},
    "cenet": {"learning_rate": 5e-3},
    **{name: {"learning_rate": 1e-2, "epochs": 4} for name in ("mag-bert", "tcmcl")},
}


@pytest.fixture(scope="module")
def train_model(tmp_path_factory, encoder, toy_knowledge):
    """Return a cached function from model name to its ``demo`` run and validation errors."""
    directory = tmp_path_factory.mktemp("learning")
    sizes = {"reader": dict(zip(["train", "valid", "test"], SPLIT_SIZES, strict=True))}
    store = kgmsa.preprocess(
        "demo", out=directory / "s", encoder=encoder, set=sizes | toy_knowledge
    )
    labels = {record.id: record.label for record in make_demo_records(*SPLIT_SIZES)}

    @cache
    def train(name):
        settings = SHORT_RUN_SETTINGS | {"model": MODEL_SIZES.get(name, {})}
        settings |= MODEL_RUN_SETTINGS.get(name, {})
        run = kgmsa.train(store.path, name, directory / name, set=settings, **CPU_FP32)
        table = kgmsa.predict(run.path, data=store.path, split="valid", **CPU_FP32).table
        return run, (table["prediction"] - table["id"].map(labels)).abs().set_axis(table["id"])

    return train


@pytest.mark.parametrize("name", [name for name in MODELS if len(MODELS[name].can_use) > 1])
def test_multimodal_model_outperforms_text_baseline(name, train_model):
    (run, errors), (_, text_errors) = train_model(name), train_model("text")
    error_reduction = text_errors - errors
    assert error_reduction.mean() > 0.1
    # A better text model cannot improve on the samples whose label depends on another modality.
    for modality in set(run.config["modalities"]) - {"text"}:
        assert error_reduction[error_reduction.index.str.endswith(modality)].mean() > 0.4, modality


@pytest.mark.parametrize("name", MODELS)
def test_run_records_used_modalities_and_supports_explain(name, train_model):
    run, _ = train_model(name)
    expected_modalities = [modality for modality in MODALITIES if modality in MODELS[name].can_use]
    assert f"{name} on {'+'.join(expected_modalities)}" in str(kgmsa.info(run.path))
    assert run.config["modalities"] == expected_modalities
    explanation = kgmsa.explain(run.path, "a good film")
    assert explanation.modalities["modality"].tolist() == expected_modalities
    assert explanation.words["attribution"].abs().gt(0).all()
    assert 'id="words"' in explanation.to_html()


def test_text_baseline_drops_other_modalities(demo_store, tmp_path, capsys):
    options = {"modalities": "text,audio", "epochs": 1, **CPU_FP32}
    assert kgmsa.train(demo_store, "text", tmp_path, **options).config["modalities"] == ["text"]
    kgmsa.train(out=tmp_path, resume=True, **options)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="needs text"):
        kgmsa.train(demo_store, "text", tmp_path / "other", modalities="audio")


@pytest.mark.usefixtures("cached_text_encoder")
@pytest.mark.parametrize("name", [name for name in MODELS if "vision" in MODELS[name].can_use])
def test_training_with_attribute_words_frozen_encoder_and_explicit_edges(
    name, make_store, small_presets, tmp_path
):
    records = [
        dataclasses.replace(
            record, audio=None, vision=None, attributes=("film", "meal", "trip")[: index % 4]
        )
        for index, record in enumerate(make_demo_records(8, 4, 1))
    ]
    settings = {"encoder.freeze": True, "edges.explicit": True, "allow_informative_absence": True}
    run = kgmsa.train(make_store(records).path, name, tmp_path, epochs=1, set=settings).path
    attribute_sets = [(), ("film",), ("meal", "unseen")]
    samples = [Record(str(words), "fine", attributes=words) for words in attribute_sets]
    scores = kgmsa.Predictor(run, **CPU_FP32)(samples).table["prediction"]
    assert np.isfinite(scores).all() and scores.is_unique
