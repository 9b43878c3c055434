import pytest

from kgmsa.presets import get_published_scores, load_preset
from kgmsa.registry import MODELS, READERS

BASELINES = sorted(set(MODELS) - {"mmkt", "kd-msa"})


@pytest.mark.parametrize("dataset", ["twitter2019", "mosi", "demo", "dataset-without-preset"])
def test_baselines_inherit_only_batch_size_and_epochs_from_mmkt(dataset):
    expected = {key: load_preset("mmkt", dataset)[key] for key in ("batch_size", "epochs")}
    presets = {name: load_preset(name, dataset) for name in BASELINES}
    if dataset == "twitter2019":
        assert presets.pop("hfm") == expected | {"class_weights": "balanced", "select_by": "f1"}
    probe_settings = {"epochs": 20, "patience": 8, "encoder": {"freeze": True}}
    assert presets.pop("probe") == expected | probe_settings
    assert presets == dict.fromkeys(presets, expected)


@pytest.mark.parametrize("model", ["mmkt", "kd-msa"])
def test_clip_settings_apply_only_to_mosi_clips(model):
    expected = load_preset(model, "mosi") | {"modality_dropout": 0.5}
    assert load_preset(model, "mosi", has_clips=True) == expected != load_preset(model, "mosi")
    assert load_preset(model, "table", has_clips=True) == load_preset(model, "table")


def test_custom_model_has_no_preset_or_published_scores():
    assert load_preset("custom:Model", "mosi") == get_published_scores("custom:Model", "mosi") == {}


def test_published_scores_are_keyed_by_model_and_dataset():
    assert get_published_scores("kd-msa", "mosi")["mae"] == 0.7123
    assert get_published_scores("hfm", "twitter2019")["accuracy"] == 0.8344
    assert get_published_scores("hfm", "mosi") == get_published_scores("text", "mosi") == {}


def test_published_scores_have_consistent_metrics_and_are_fractions():
    for dataset in READERS:
        rows = [row for model in MODELS if (row := get_published_scores(model, dataset))]
        assert all(row.keys() == rows[0].keys() for row in rows)
        assert all(0 < score < 1 for row in rows for score in row.values())
