import pickle

import numpy as np
import pytest

from kgmsa.datasets.video import Mosei, Mosi, Sims, SimsV2
from kgmsa.errors import ConfigError
from kgmsa.testing.mmsa_files import write_mmsa_file


@pytest.mark.parametrize(
    ("reader", "aligned", "audio_shape", "vision_shape"),
    [
        (Mosi, False, (375, 5), (500, 20)),
        (Mosei, False, (500, 74), (500, 35)),
        (Mosei, True, (50, 74), (50, 35)),
        (Sims, False, (400, 33), (55, 709)),
        (SimsV2, False, (925, 25), (232, 177)),
    ],
)
def test_files_have_real_shapes_and_reader_strips_padding(
    tmp_path, reader, aligned, audio_shape, vision_shape
):
    path = write_mmsa_file(tmp_path / "a.pkl", reader.name, (6, 2, 1), "audio", aligned=aligned)
    records = list(reader().read(path).records)
    assert [record.split for record in records] == ["train"] * 6 + ["valid"] * 2 + ["test"]
    assert len({record.id for record in records}) == 9
    assert (records[0].audio.shape, records[0].vision.shape) == (audio_shape, vision_shape)
    assert min(len(record.audio) for record in records) < audio_shape[0]
    assert not np.isfinite(records[0].audio).all()
    assert all(
        record.audio.any(axis=1).all() and record.vision.any(axis=1).all() for record in records
    )
    assert records[0].text.isascii() == (reader.language == "en")
    assert len(records[0].unimodal_labels) == (3 if reader.language == "zh" else 0)


@pytest.mark.parametrize("signal", ["audio", "vision", None])
def test_only_signal_modality_predicts_held_out_labels(tmp_path, signal):
    path = write_mmsa_file(tmp_path / "a.pkl", "mosi", (200, 0, 200), signal)
    records = list(Mosi().read(path).records)
    labels = np.array([record.label for record in records])
    assert np.mean([len(record.vision) for record in records]) / 15 == pytest.approx(3.9, abs=0.5)
    for modality in "audio", "vision":
        means = np.array([[1, *getattr(record, modality)[1:].mean(axis=0)] for record in records])
        weights = np.linalg.lstsq(means[:200], labels[:200])[0]
        correlation = np.corrcoef(means[200:] @ weights, labels[200:])[0, 1]
        assert correlation > 0.95 if modality == signal else abs(correlation) < 0.25


def test_seed_determines_file_and_full_only_adds_text_states(tmp_path):
    def write_and_read_bytes(**options):
        return write_mmsa_file(tmp_path / "a.pkl", "mosi", (2, 1, 1), None, **options).read_bytes()

    assert write_and_read_bytes() == write_and_read_bytes() != write_and_read_bytes(seed=1)
    full_split = pickle.loads(write_and_read_bytes(full=True))["test"]
    assert full_split.pop("text").shape == (1, 50, 768)
    np.testing.assert_equal(full_split, pickle.loads(write_and_read_bytes())["test"])


@pytest.mark.parametrize(("corpus", "signal"), [("iemocap", None), ("mosi", "text")])
def test_invalid_corpus_or_signal_raises(tmp_path, corpus, signal):
    with pytest.raises(ConfigError, match="cannot generate"):
        write_mmsa_file(tmp_path / "a.pkl", corpus, (1, 1, 1), signal)
