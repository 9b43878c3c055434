import socket
from threading import Thread

import huggingface_hub
import pandas as pd
import pytest
from huggingface_hub import constants, hf_api

import kgmsa
from tests.helpers import CPU_FP32
from tests.media import write_image, write_tiny_resnet
from tests.sharing.mock_hub import TOKEN, MockHub
from tests.small_models import get_small_settings


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Direct every Hub request to a mock, and fail the test if another address is resolved."""
    other_addresses, resolve_address = [], socket.getaddrinfo

    def resolve_loopback_only(host, port, *arguments, **options):
        if host != "127.0.0.1":
            other_addresses.append(host)
            raise AssertionError(f"a test tried to connect to {host}")
        return resolve_address(host, port, *arguments, **options)

    with MockHub() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.chdir(tmp_path)
        huggingface_hub.close_session()
        yield server
        huggingface_hub.close_session()
        server.shutdown()
    assert not other_addresses


@pytest.fixture(scope="session")
def train_small_run(tmp_path_factory):
    """Return a function that trains a small model for one epoch."""

    def train_model(store, model="text", **settings):
        settings |= {f"model.{key}": x for key, x in get_small_settings(model).items()}
        out = tmp_path_factory.mktemp("member")
        return kgmsa.train(store, out=out, model=model, epochs=1, set=settings, **CPU_FP32).path

    return train_model


@pytest.fixture(scope="session")
def text_run(demo_store, train_small_run):
    return train_small_run(demo_store)


@pytest.fixture(scope="session")
def image_store(tmp_path_factory, encoder, toy_knowledge):
    """Texts and images in three classes, with a local image model."""
    directory = tmp_path_factory.mktemp("images")
    classes = [("good", "<b>glad</b>"), ("bad", "sad"), ("plain", "[x](y)")]
    rows = [
        {"text": f"a {word} day {index}", "label": label, "id": f"sample-id-{index}"}
        | {"split": ("train", "train", "valid", "test")[index // 6], "image": f"{index}.png"}
        for index, (word, label) in enumerate(classes * 8)
    ]
    for index, row in enumerate(rows):
        write_image(directory / row["image"], index)
    pd.DataFrame(rows).to_csv(table := directory / "table.csv", index=False)
    settings = toy_knowledge | {"images.model": str(write_tiny_resnet(directory / "resnet"))}
    return kgmsa.preprocess("table", table, directory / "store", encoder=encoder, set=settings).path


@pytest.fixture(scope="session")
def image_runs(image_store, train_small_run):
    return [
        train_small_run(image_store),
        train_small_run(image_store, "probe", modalities="vision"),
        train_small_run(image_store, "mmkt", seed=1),
    ]


@pytest.fixture(scope="session")
def image_ensemble(image_runs, tmp_path_factory):
    return kgmsa.ensemble(image_runs, tmp_path_factory.mktemp("ensemble"), **CPU_FP32).path
