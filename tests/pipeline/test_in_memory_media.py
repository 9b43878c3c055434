import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.io import wavfile

import kgmsa
from kgmsa import Record
from kgmsa.errors import ConfigError, DataError
from kgmsa.features import clips, images
from tests import media
from tests.helpers import CPU_FP32, make_demo_records

pytestmark = pytest.mark.filterwarnings("ignore:n_fft")
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
TONE = media.generate_tone()


def decode_image(image):
    source = Record("a", "", image=image).files["image"]
    return np.asarray(images.open_image(source, images.SHORT_SIDE))


def decode_sound(sound):
    return clips.read_audio(Record("a", "", sound=sound).files["sound"], 16_000)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "mode, suffix",
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGBA", "I;16")),
        *(("RGB", suffix) for suffix in ("jpg", "webp")),
        ("CMYK", "tif"),
    ],
)
def test_pil_images_and_bytes_decode_like_their_file(tmp_path, mode, suffix, orientation):
    image = Image.fromarray(np.dstack([PIXELS, PIXELS[:, :, 0]])).convert(mode)
    (exif := Image.Exif())[0x0112] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    expected = decode_image(path)
    assert expected.shape[:2] == ((30, 20) if orientation == 6 else (20, 30))
    with Image.open(path) as lazy, Image.open(io.BytesIO(path.read_bytes())) as loaded:
        loaded.load()
        content = path.read_bytes()
        # The second use of each object shows that the first did not modify or close it.
        for source in [lazy, loaded, content, bytearray(content), io.BytesIO(content)] * 2:
            np.testing.assert_array_equal(decode_image(source), expected)


def test_large_jpeg_is_downscaled_like_its_file_unless_it_was_edited(tmp_path):
    Image.effect_noise((1024, 1024), 60).save(path := tmp_path / "a.jpg")
    with Image.open(path) as image:
        np.testing.assert_array_equal(decode_image(image), decode_image(path))
        image.paste(255, (0, 0, 1024, 1024))
        assert (decode_image(image) == 255).all()


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_decodes_to_rgb(mode):
    assert decode_image(Image.new(mode, (6, 5))).shape == (5, 6, 3)


def test_image_arrays_of_any_layout_and_dtype_decode_identically():
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    opaque = np.dstack([PIXELS, np.full((20, 30), 255)])
    arrays = [PIXELS, PIXELS / 255, PIXELS.astype(np.uint16) * 257, np.asfortranarray(PIXELS)]
    for array in [*arrays, opaque, tensor, (tensor / 255).requires_grad_()]:
        np.testing.assert_array_equal(decode_image(array), PIXELS)
    np.testing.assert_array_equal(decode_image(PIXELS[:, :, 0]), PIXELS[:, :, [0, 0, 0]])


@pytest.mark.parametrize(
    "image, message",
    [
        (PIXELS.astype(float), "floats from 0 to 1"),
        (PIXELS / 128 - 1, "without normalization"),
        (np.full((8, 8, 3), np.nan), "got float64 from nan"),
        (PIXELS[None], r"got \[1, 20, 30, 3\]"),
        (PIXELS[:3], "ambiguous"),
        (PIXELS[:0], "expected shape"),
        (PIXELS.astype(str), "real numbers"),
        (np.broadcast_to(np.uint8(0), (9000, 9000, 3)), "more than 80,000,000 pixels"),
        (Image.new("1", (9000, 9000)), "more than 80,000,000 pixels"),
        (Image.new("RGB", (0, 4)), "its size"),
        (b"", "cannot identify"),
        ([PIXELS], "expected a path, a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_is_rejected(image, message):
    with pytest.raises(DataError, match=f"in image of sample 'a'>: .*{message}"):
        decode_image(image)


def test_closed_image_is_rejected(tmp_path):
    with Image.open(media.write_image(tmp_path / "a.png")) as image:
        pass
    with pytest.raises(DataError, match="closed"):
        decode_image(image)


@pytest.mark.parametrize("dtype, scale", [("f4", 1), ("f8", 1), ("i2", 2**15), ("i4", 2**31)])
def test_waveforms_decode_like_their_file(tmp_path, dtype, scale):
    stereo = (np.random.default_rng(0).uniform(-0.9, 0.9, (4000, 2)) * scale).astype(dtype)
    wavfile.write(path := tmp_path / "a.wav", 16_000, stereo)
    expected = decode_sound(path)
    np.testing.assert_allclose(expected, stereo.mean(axis=1) / scale, atol=1e-6)
    tensor = torch.from_numpy(stereo).T
    for sound in (stereo, 16_000), (tensor, 16e3), wavfile.read(path), path.read_bytes():
        np.testing.assert_array_equal(decode_sound(sound), expected)


@pytest.mark.parametrize(
    "sound, message",
    [
        (TONE, r"\(waveform, sample_rate\)"),
        ((TONE, None), "sample_rate must be a number"),
        ((TONE, 16), "got 16"),
        ((TONE, np.nan), "got nan"),
        ((TONE * 32768, 16_000), "from -1 to 1"),
        ((TONE * np.nan, 16_000), "NaN"),
        ((TONE.astype(np.int64), 16_000), "got int64"),
        ((np.zeros((50, 33)), 16_000), r"got \[50, 33\]"),
        ((TONE[:0], 16_000), r"got \[0\]"),
        ((np.zeros(421_000), 1000), "420 seconds"),
        (b"not a sound", "Invalid data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_sound_is_rejected(sound, message):
    with pytest.raises(DataError, match=f"in sound of sample 'a'>.*{message}"):
        decode_sound(sound)


@pytest.fixture(scope="module")
def media_run(tmp_path_factory, encoder, toy_knowledge):
    """A run on images, sound and video, whose files are in its parent directory."""
    directory = tmp_path_factory.mktemp("media")
    media.write_image(directory / "a.png", 9)
    media.write_audio(directory / "a.wav")
    media.write_video(directory / "a.mp4", wave=TONE)
    rows = [
        {"text": f"good {index}", "label": index / 4, "split": "train" if index < 2 else "valid"}
        for index in range(4)
    ]
    rows[0] |= {"image": "a.png", "audio": "a.wav"}
    rows[1] |= {"video": "a.mp4"}
    pd.DataFrame(rows).to_csv(directory / "table.csv", index=False)
    resnet = media.write_tiny_resnet(directory / "resnet")
    settings = toy_knowledge | {"images.model": str(resnet)}
    store = kgmsa.preprocess(
        "table", directory / "table.csv", out=directory / "store", encoder=encoder, set=settings
    )
    return kgmsa.train(store.path, out=directory / "run", epochs=1, **CPU_FP32).path


def assert_tables_match(actual, expected):
    # Repeated calls can differ in the last bit of a float32.
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=2e-7)


def test_in_memory_inputs_match_file_predictions(media_run):
    predictor, directory = kgmsa.Predictor(media_run, cache=True, **CPU_FP32), media_run.parent
    expected = predictor("good", image=directory / "a.png", audio=directory / "a.wav").table
    assert not expected.equals(predictor("good").table)
    image, sound = Image.open(directory / "a.png"), (TONE, 16_000)
    row = {"text": "good", "image": np.asarray(image), "audio": sound}
    for predictions in (
        predictor(Record("1", "good", image=image, sound=sound)),
        predictor(**row),
        predictor([row]),
        predictor(pd.DataFrame([row | {"image": image}])),
        kgmsa.predict(media_run, **row, **CPU_FP32),
    ):
        assert_tables_match(predictions.table, expected)
    assert_tables_match(predictor([image]).table, predictor(image=directory / "a.png").table)
    video = directory / "a.mp4"
    assert_tables_match(predictor(video=video.read_bytes()).table, predictor(video=video).table)

    rows = [row | {"image": b"corrupt"}, row, row | {"image": None}]
    predictions = predictor(rows, skip_bad_rows=True)
    assert predictions.table["id"].tolist() == ["2", "3"] and "row 1" in predictions.skipped[0]


def test_explain_accepts_in_memory_media(media_run):
    path = media_run.parent / "a.png"
    expected, actual = (
        kgmsa.explain(media_run, "good", image, audio=(TONE, 16_000), device="cpu")
        for image in (path, np.asarray(Image.open(path)))
    )
    assert_tables_match(pd.DataFrame(actual.prediction), pd.DataFrame(expected.prediction))
    np.testing.assert_array_equal(actual.picture, expected.picture)


@pytest.fixture(scope="module")
def predictor(demo_run):
    return kgmsa.Predictor(demo_run, **CPU_FP32)


def test_tensor_frames_match_array_predictions(predictor):
    frames = make_demo_records(1, 1, 1)[0].audio
    tensor = torch.tensor(frames, requires_grad=True)
    expected, actual = (predictor(Record("1", "good", audio=audio)) for audio in (frames, tensor))
    assert_tables_match(actual.table, expected.table)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"samples": b"abc"}, "bytes, whose modality is ambiguous"),
        ({"samples": PIXELS}, "ndarray, whose modality is ambiguous"),
        ({"samples": Record("1", "", audio=(TONE, 16_000))}, "pass media as sound"),
        ({"samples": Record("1", "", vision=Image.new("L", (4, 4)))}, "pass media as image"),
        ({"samples": Record("1", "", audio_features=PIXELS)}, "must be a path"),
        ({"text": ["a", "b"]}, "text must be one string"),
        ({"image": PIXELS}, "cannot extract from an image"),
        ({"samples": ["a"], "image": PIXELS}, "expected either samples"),
        ({}, "expected either samples"),
    ],
)
def test_ambiguous_arguments_are_rejected(predictor, arguments, message):
    with pytest.raises((DataError, ConfigError), match=message):
        predictor(**arguments)
