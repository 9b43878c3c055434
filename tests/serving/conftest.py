import pandas as pd
import pytest

import kgmsa
from kgmsa.serving import Server
from tests.helpers import CPU_FP32
from tests.media import write_image, write_tiny_resnet, write_video


@pytest.fixture(scope="session")
def media_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("media")
    write_image(directory / "image.png", 7)
    write_image(directory / "dark.png", 1)
    write_video(directory / "video.mp4")
    return directory


@pytest.fixture(scope="session")
def media_predictor(media_directory, encoder, toy_knowledge):
    """A classifier of texts with a context, a target, and an image or a video."""
    files = {"image": "image.png"}, {"image": "dark.png"}, {"video": "video.mp4"}
    rows = [
        {"text": f"a {word} day {index}", "label": label, "context": "how was it", "target": "day"}
        | {"split": ("train", "train", "valid", "test")[index // 3]}
        | files[index % 3]
        for index, (word, label) in enumerate([("good", "<b>glad</b>"), ("bad", "sad")] * 6)
    ]
    pd.DataFrame(rows).to_csv(table := media_directory / "table.csv", index=False)
    features = {
        "images": {"model": str(write_tiny_resnet(media_directory / "resnet"))},
        "video": {"modalities": ["vision"]},
    }
    store = kgmsa.preprocess(
        "table", table, media_directory / "store", encoder=encoder, set=toy_knowledge | features
    )
    settings = {"model": {"channels": 16, "heads": 2}}
    run = kgmsa.train(store, out=media_directory / "moods", epochs=1, set=settings, **CPU_FP32)
    return kgmsa.Predictor(run, **CPU_FP32)


@pytest.fixture(scope="session")
def demo_predictor(demo_run):
    """A regression model of texts and precomputed features."""
    return kgmsa.Predictor(demo_run, **CPU_FP32)


@pytest.fixture(scope="module")
def media_server(media_predictor):
    with Server(media_predictor, port=0) as server:
        yield server


@pytest.fixture(scope="module")
def demo_server(demo_predictor):
    with Server(demo_predictor, port=0) as server:
        yield server


@pytest.fixture(scope="session")
def concat_run(demo_store, tmp_path_factory):
    """The cheapest model to export that uses every modality."""
    out = tmp_path_factory.mktemp("concat")
    return kgmsa.train(demo_store, out=out, model="concat", epochs=1, **CPU_FP32).path


@pytest.fixture(scope="session")
def concat_export(concat_run, tmp_path_factory):
    return kgmsa.export(concat_run, tmp_path_factory.mktemp("export")).path


@pytest.fixture
def export_server(concat_export):
    with Server(concat_export, port=0) as server:
        yield server
