"""Backward compatibility with every released store and run format. Never rewrite an archive."""

import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa.data import Store
from kgmsa.data.ragged import Ragged
from kgmsa.features import clips
from kgmsa.utils.manifest import RUN, STORE
from tests.formats.write_archive import (
    DEMO_SETTINGS,
    KNOWLEDGE_SETTINGS,
    SMALL_MODEL_CONFIGS,
    TABLE_FILE_COLUMNS,
    TEXT,
    preprocess_table,
)

ARCHIVES = sorted(Path(__file__).parent.glob("store*.zip"))
#: Written by release 0.1.0, from generated files in MVSA-Single's layout and a tiny ResNet.
IMAGE_ARCHIVE = Path(__file__).with_name("images-store1-run1.zip")


@pytest.fixture
def unpack_archive(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_predictions_match(expected_file, run, atol=1e-4, **arguments):
    expected = pd.read_csv(expected_file, dtype={"id": str}, keep_default_na=False, na_values=[""])
    table = kgmsa.predict(run, **arguments).table.replace("", float("nan"))
    if "label" not in expected:  # archives before store format 3 have no such column
        table = table.drop(columns="label", errors="ignore")
    pd.testing.assert_frame_equal(table, expected, check_dtype=False, atol=atol)


def assert_only_views_change(summary):
    # The archive's encoder has moved; no other setting may be reported as changed.
    reuse_note, *changes = summary.notes[-1].split("; ")
    assert reuse_note == "reused the existing store"
    assert [change.split()[0] for change in changes] == ["encoder"]


def test_current_format_versions_have_an_archive():
    assert f"store{STORE.version}-run{RUN.version}" in [archive.stem for archive in ARCHIVES]


@pytest.mark.parametrize("model", SMALL_MODEL_CONFIGS)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.stem)
def test_released_store_and_run_are_compatible(unpack_archive, small_presets, model):
    assert_predictions_match(f"{model}-store.csv", model, data="store")
    assert_predictions_match(f"{model}-text.csv", model, text=TEXT)
    assert kgmsa.info("store").sizes == {"train": 24, "valid": 4, "test": 4}
    assert kgmsa.evaluate(model).samples == 4
    assert kgmsa.train("store", model, "again", epochs=1).best_epoch == 1
    assert_only_views_change(
        kgmsa.preprocess("demo", out="store", encoder="encoder", set=DEMO_SETTINGS)
    )


@pytest.mark.parametrize("name", ["export", "ensemble"])
@pytest.mark.parametrize("archive", ARCHIVES[5:], ids=lambda archive: archive.stem)
def test_released_export_and_ensemble_are_compatible(unpack_archive, name):
    assert_predictions_match(f"{name}-store.csv", name, data="store")


@pytest.mark.parametrize("archive", [IMAGE_ARCHIVE])
def test_released_run_accepts_images(unpack_archive, small_presets):
    assert_predictions_match("store.csv", "run", data="store")
    assert_predictions_match("image.csv", "run", text=TEXT, image="raw/data/1.png")
    retrained_run = kgmsa.train("store", out="again", epochs=1).path
    assert kgmsa.predict(retrained_run, TEXT, "raw/data/1.png").notes == []
    settings = KNOWLEDGE_SETTINGS | {"images.model": "resnet"}
    old_summary, new_summary = (
        kgmsa.preprocess("mvsa_single", "raw", out, encoder="encoder", set=settings)
        for out in ("store", "new")
    )
    assert_only_views_change(old_summary)
    assert_predictions_match("store.csv", "run", data=new_summary.path)


@pytest.fixture
def keep_audio_end_padding(monkeypatch):
    """Decode as av 18 did for the archives. av 19 trims AAC's end padding."""
    decode_stream = clips._decode_stream

    def demux_without_end_trimming(container, stream):
        for packet in container.demux(stream):
            if stream.type == "audio" and packet.size and packet.pts > 0:
                packet = av.Packet(bytes(packet))  # a copy without side data
                packet.stream = stream
            yield packet

    def decode_untrimmed(container, stream):
        demux = partial(demux_without_end_trimming, container)
        return decode_stream(SimpleNamespace(demux=demux), stream)

    if int(av.__version__.partition(".")[0]) >= 19:
        monkeypatch.setattr(clips, "_decode_stream", decode_untrimmed)


@pytest.mark.usefixtures("keep_audio_end_padding")
@pytest.mark.parametrize("name", TABLE_FILE_COLUMNS)
@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda archive: archive.stem)
def test_released_run_applies_feature_recipes(unpack_archive, name):
    # Versions of the decoders differ in the last bits.
    assert_predictions_match(f"{name}-predictions.csv", f"{name}-run", 1e-3, input=f"{name}.csv")
    saved = Store(f"{name}-store").manifest.origin.settings
    # A store before format 4 keeps its MFCCs, although the call does not set audio.model.
    audio_model = saved.get("audio", {}).get("model")
    use_image_model = saved["images"]["model"].endswith("resnet")
    assert_only_views_change(preprocess_table(name, use_image_model, audio_model))


@pytest.mark.parametrize("has_training_store", [True, False])
@pytest.mark.parametrize("archive", [Path(__file__).with_name("store2-run3.zip")])
def test_version_3_run_excludes_training_samples(unpack_archive, has_training_store):
    # Edit a copy: features that are extracted again can differ in the last bits.
    other_store = Store(shutil.copytree("faces-store", "other"))
    samples, base_directory = other_store.samples, other_store.path / "base"
    texts = [text.upper() if has_training_store else text for text in samples.texts.to_strings()]
    ids = [f"new{index}" for index in range(len(samples))]
    for name, strings in ("ids", ids), ("texts", texts):
        shutil.rmtree(base_directory / name)
        Ragged.from_strings(strings).save(base_directory / name)
    overlap_count = np.count_nonzero(samples.splits < 2)
    np.save(base_directory / "splits.npy", np.full(len(ids), 2, np.uint8))
    STORE.write(other_store.path, STORE.read(other_store.path) | {"fingerprint": "other"})
    if not has_training_store:
        shutil.rmtree("faces-store")
    assert kgmsa.evaluate("faces-run", "other").excluded_count == overlap_count == 7
