"""A run that was trained on raw clips in CMU's layout scores a video file as its store does."""

import shutil

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa.data import Store
from kgmsa.errors import ConfigError, DataError
from kgmsa.runs.configuration import resolve_config
from kgmsa.utils.manifest import STORE
from tests import media
from tests.helpers import CPU_FP32
from tests.small_models import get_small_settings

TEXTS = ["AWFUL", "GOOD", "BAD TRIP", "FINE TRIP", "SO AWFUL", "SO GOOD", "A GOOD TRIP", ""]
SPLITS = ["train"] * 4 + ["valid"] * 2 + ["test"] * 2


@pytest.fixture(scope="module")
def clips_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mosi")
    for index in range(len(TEXTS)):
        wave = media.generate_tone(200 + 300 * index, seconds=0.5 + index / 4)
        path = directory / f"Raw/Video/Segmented/v_{index}.mp4"
        media.write_video(path, [30 * index] * 4, wave=wave)
    cells = {"video_id": "v", "clip_id": range(len(TEXTS)), "text": TEXTS}
    table = pd.DataFrame(cells | {"label": [-1, 1] * 4, "mode": SPLITS})
    table.to_csv(directory / "label.csv", index=False)
    return directory / "Raw"


@pytest.fixture
def preprocess_audio(clips_directory, encoder, toy_knowledge, tmp_path):
    def preprocess_audio(**audio_settings):
        settings = toy_knowledge | {"video.modalities": "audio", "audio": audio_settings}
        return kgmsa.preprocess(
            "mosi", clips_directory, tmp_path / "store", encoder=encoder, set=settings
        )

    return preprocess_audio


def test_new_video_is_scored_as_in_store(clips_directory, encoder, toy_knowledge, tmp_path):
    whisper = media.write_tiny_whisper(tmp_path / "models/whisper")
    speech_model = media.write_tiny_whisper(tmp_path / "models/speech", init_std=0.3)
    settings = toy_knowledge | {
        "images.model": str(media.write_tiny_resnet(tmp_path / "models/resnet")),
        "audio": {"model": str(speech_model), "pooling": "max", "nodes_per_second": 5},
    }
    options = {"encoder": encoder, "transcribe": whisper, "set": settings}
    store = kgmsa.preprocess("mosi", clips_directory, tmp_path / "store", **options).path
    model_settings = {"model": get_small_settings("mmkt")}
    run = kgmsa.train(store, out=tmp_path / "run", epochs=1, set=model_settings, **CPU_FP32).path
    expected = kgmsa.predict(run, data=store, **CPU_FP32).table["prediction"]
    shutil.rmtree(store)
    shutil.rmtree(tmp_path / "models")

    predictor, videos = kgmsa.Predictor(run, **CPU_FP32), clips_directory / "Video/Segmented"
    typed = predictor(TEXTS[6], video=videos / "v_6.mp4").table
    transcribed = predictor("", video=videos / "v_7.mp4").table
    assert transcribed["transcript"].item()
    actual = [typed["prediction"].item(), transcribed["prediction"].item()]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    other_audio = predictor(TEXTS[6], video=videos / "v_6.mp4", audio=videos / "v_0.mp4").table
    assert abs(other_audio["prediction"].item() - actual[0]) > 1e-4


def test_modality_dropout_is_default_only_with_clips(
    preprocess_audio, clips_directory, encoder, toy_knowledge, tmp_path
):
    clips_store = Store(preprocess_audio(model="mfcc").path)
    assert resolve_config(clips_store, {}).modality_dropout == 0.5
    assert resolve_config(clips_store, {"modality_dropout": 0}).modality_dropout == 0

    labels = shutil.copy(clips_directory.parent / "label.csv", tmp_path)
    summary = kgmsa.preprocess(
        "mosi", labels, tmp_path / "text", encoder=encoder, set=toy_knowledge
    )
    assert resolve_config(Store(summary.path), {}).modality_dropout == 0


def test_store_without_audio_settings_keeps_mfccs(preprocess_audio):
    path = preprocess_audio(model="mfcc").path
    manifest = STORE.read(path)
    del manifest["origin"]["settings"]["audio"], manifest["settings"]["audio"]
    STORE.write(path, manifest)
    assert "reused the existing store" in preprocess_audio().notes[-1]
    with pytest.raises(DataError, match=r"audio\.model was 'mfcc', now 'other/model'"):
        preprocess_audio(model="other/model")

    (path / "base/labels.npy").write_text("corrupt")
    repaired_store = Store(preprocess_audio().path)
    assert repaired_store.inputs["audio"].width == 33
    assert repaired_store.manifest.origin.settings == manifest["origin"]["settings"]
    assert repaired_store.find_pretrained_model("audio_encoder") is None


def test_speech_encoder_setting_is_rejected_for_mfccs(preprocess_audio):
    with pytest.raises(ConfigError, match=r"audio\.layer does not apply: .* other than mfcc"):
        preprocess_audio(model="mfcc", layer=1)
