"""Runs of the baselines from kgmsa 0.6.0 keep their predictions, and resume with their loss."""

import json
import shutil
from pathlib import Path

import pytest

import kgmsa
from kgmsa.errors import ConfigError
from kgmsa.runs import migrations
from tests.formats.test_released_formats import assert_predictions_match
from tests.formats.write_baseline_archive import ARCHIVE, MODEL_SIZES, TEXT


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, directory := tmp_path_factory.mktemp("baselines"))
    # A run records the absolute path of its encoder, which the archive has made relative.
    for path in *directory.glob("*/run.json"), directory / "study/study.json":
        encoder_path = json.dumps(str(directory / "encoder"))
        path.write_text(path.read_text().replace('name": "encoder"', f'name": {encoder_path}'))
    return directory


@pytest.fixture(autouse=True)
def enter_archive_directory(archive_directory, monkeypatch):
    monkeypatch.chdir(archive_directory)


@pytest.mark.parametrize("model", MODEL_SIZES)
def test_finished_run_keeps_its_predictions(model):
    assert_predictions_match(f"{model}-store.csv", model, data="store")
    assert_predictions_match(f"{model}-text.csv", model, text=TEXT)


@pytest.mark.parametrize("model", MODEL_SIZES)
def test_unfinished_run_resumes_with_the_same_loss(model):
    expected, epochs = json.loads(Path(f"{model}-epoch.json").read_text()), []
    run = kgmsa.train(out=f"{model}-unfinished", resume=True, on_epoch=epochs.append)
    for key in "train_loss", "valid_mae":
        assert epochs[-1][key] == pytest.approx(expected[key], abs=1e-3)
    assert run.config["model"]["revision"] == 1


def test_study_resumes_only_at_its_revision():
    options = {"seeds": 1, "out": "study", "epochs": 1, "precision": "fp32"}
    with pytest.raises(ConfigError, match=r"\(model.revision was 1, now 2\)"):
        kgmsa.compare("store", ["hfm"], set={"model": MODEL_SIZES["hfm"]}, **options)
    expected_results = Path("study/results.csv").read_text()
    kgmsa.compare("store", ["hfm"], set={"model": MODEL_SIZES["hfm"] | {"revision": 1}}, **options)
    assert Path("study/results.csv").read_text() == expected_results


def test_migration_adds_only_missing_keys():
    config = {"model": {"name": "tfn", "revision": 2}, "epochs": 2}
    expected = config | {"model": {"name": "tfn", "revision": 2, "lstm_channels": 128}}
    assert migrations.migrate_config(config) == expected
    assert "lstm_channels" not in config["model"]


def test_tcmcl_run_of_format_6_has_no_channel_embeddings():
    settings = {"epochs": 1, "precision": "fp32", "model.channel_embeddings": False}
    path = kgmsa.train("store", "tcmcl", "tcmcl", set=settings).path / "run.json"
    kgmsa.predict("tcmcl", data="store", out="tcmcl-store.csv")
    manifest = json.loads(path.read_text())
    del manifest["config"]["model"]["channel_embeddings"]
    path.write_text(json.dumps(manifest | {"format_version": 6}))
    assert_predictions_match("tcmcl-store.csv", "tcmcl", data="store")
