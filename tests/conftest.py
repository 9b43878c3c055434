"""Shared fixtures.

xdist's controller imports this module before it starts the workers, so the fixtures import
PyTorch and Transformers lazily.
"""

import filecmp
import gc
import os
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest

import kgmsa
from kgmsa.registry import READERS
from kgmsa.schema import Corpus, Task


def pytest_configure():
    gc.set_threshold(100_000, 50, 100)  # as in the CLI; it also shortens the imports


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, which a study runs after each run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed_torch():
    import torch

    # Without a GPU, torch.manual_seed formats a stack trace for each deferred device call.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


class NullFigure:
    """Replaces a Matplotlib figure and its axes, and saves an empty file."""

    def __init__(self, *_, **__):
        self.xaxis = self

    def __getattr__(self, name):
        return lambda *_, **__: None

    def subplots(self, row_count, column_count):
        return [self] * (row_count * column_count)

    def savefig(self, path, **_):
        path.touch()


@pytest.fixture(scope="session", autouse=True)
def skip_learning_curve_rendering():
    """Write an empty ``curves.png`` except in ``demo_run``, since plotting slows a small run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kgmsa.training.history.Figure", NullFigure)
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_matchers():
    """Keep toy lexicons from evicting SenticNet's matcher."""
    from kgmsa.data import word_linker

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_linker, "_get_shared_matcher", cache(word_linker.Matcher))
        yield


@pytest.fixture
def small_presets(monkeypatch):
    """Train small models by default. Subprocesses and fixtures with a wider scope do not."""
    from tests.small_models import load_small_preset

    monkeypatch.setattr("kgmsa.runs.configuration.load_preset", load_small_preset)


@pytest.fixture(scope="session", autouse=True)
def isolated_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KGMSA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def tiny_default_speech_encoder(tmp_path_factory):
    """Load a tiny random model for the default ``audio.model``, which would be downloaded."""
    from kgmsa.features import audio

    load_speech_encoder = audio.load_speech_encoder

    @cache
    def write_model():
        from tests.media import write_tiny_whisper  # Imports av, which is optional.

        return write_tiny_whisper(tmp_path_factory.mktemp("whisper"), init_std=0.3)

    def load_offline(source, layer, device):
        is_default = source == audio.AudioConfig().model
        return load_speech_encoder(write_model() if is_default else source, layer, device)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audio, "load_speech_encoder", load_offline)
        yield


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("KGMSA_DATA")
    if not directory:
        pytest.skip("set KGMSA_DATA to a directory with the real corpora")
    return Path(directory)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from kgmsa.testing import write_tiny_encoder

    return write_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def loaded_text_encoder(encoder):
    from kgmsa.features.text_encoder import TextEncoder

    return TextEncoder.pretrained(str(encoder))


@pytest.fixture
def cached_text_encoder(encoder, loaded_text_encoder, monkeypatch):
    """Copy one loaded model for every directory with the files of ``encoder``.

    This skips the load-time check, so it is for tests that start many runs.
    """
    encoder_class = type(loaded_text_encoder)
    load_pretrained, filenames = encoder_class.pretrained, ["config.json", "model.safetensors"]

    def copy_or_load(name):
        equal_filenames, _, _ = filecmp.cmpfiles(name, encoder, filenames, shallow=False)
        is_cached = equal_filenames == filenames
        return deepcopy(loaded_text_encoder) if is_cached else load_pretrained(name)

    monkeypatch.setattr(encoder_class, "pretrained", staticmethod(copy_or_load))


@pytest.fixture(scope="session")
def toy_knowledge(tmp_path_factory):
    """Settings that need neither senticnet nor nltk."""
    from kgmsa.testing.toys import TOY_LEXICON

    path = tmp_path_factory.mktemp("lexicon") / "toy.csv"
    path.write_text("concept,value\n" + "".join(f"{c},{v}\n" for c, v in TOY_LEXICON.items()))
    return {"knowledge": {"lexicon": str(path), "stem": False}}


@pytest.fixture(scope="session")
def demo_store(tmp_path_factory, encoder, toy_knowledge):
    from tests.helpers import SMALL_DEMO

    output_directory = tmp_path_factory.mktemp("demo") / "store"
    return kgmsa.preprocess(
        "demo", out=output_directory, encoder=encoder, set=SMALL_DEMO | toy_knowledge
    ).path


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory, demo_store):
    from matplotlib.figure import Figure

    from tests.helpers import CPU_FP32

    output_directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kgmsa.training.history.Figure", Figure)
        return kgmsa.train(demo_store, out=output_directory, epochs=2, **CPU_FP32).path


@pytest.fixture
def make_store(tmp_path_factory, encoder, toy_knowledge, monkeypatch):
    """Return a function that preprocesses records into a store."""
    from kgmsa.datasets import Reader

    def preprocess_records(records, task=None, out=None, **settings):
        class InMemoryReader(Reader):
            def read(self, raw):
                return Corpus(task or Task(scale="mosi"), records)

        monkeypatch.setitem(READERS._components, "in-memory", InMemoryReader)
        output_directory = out or tmp_path_factory.mktemp("store")
        return kgmsa.preprocess(
            "in-memory", out=output_directory, encoder=encoder, set=toy_knowledge | settings
        )

    return preprocess_records
