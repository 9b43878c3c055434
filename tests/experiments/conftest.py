import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

import kgmsa
from kgmsa.data import samples
from kgmsa.experiments import runner, tasks
from tests.experiments.models import DOUBLED, FAST_OPTIONS, POOLED


@pytest.fixture(autouse=True)
def skip_plots_and_gc(monkeypatch):
    """Plotting and garbage collection dominate these runs. Session fixtures still do both."""
    monkeypatch.setattr(tasks, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(runner, "plot_study", lambda *_: None)
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: path.touch())


@pytest.fixture(autouse=True)
def use_cached_text_encoder(cached_text_encoder):
    """A study loads the encoder for each dry run and each run."""


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory, demo_store):
    out = tmp_path_factory.mktemp("study")
    return kgmsa.compare(demo_store, [POOLED, DOUBLED], out, seeds=2, **FAST_OPTIONS)


@pytest.fixture
def study_copy(finished_study, tmp_path):
    return shutil.copytree(finished_study.path, tmp_path / "study")


@pytest.fixture
def forbid_test_labels(monkeypatch, demo_store):
    """Fail the test if any of the store's test labels is read."""
    test_rows, load = (
        kgmsa.Store(demo_store).samples.get_split_indices("test"),
        samples.Samples.load,
    )

    class GuardedLabels:
        def __init__(self, labels):
            self._labels = labels

        def __getitem__(self, key):
            if np.isin(key[0] if isinstance(key, tuple) else key, test_rows).any():
                pytest.fail("a test label was read")
            return self._labels[key]

    def load_guarded(directory):
        loaded = load(directory)
        return samples.Samples(**vars(loaded) | {"labels": GuardedLabels(loaded.labels)})

    monkeypatch.setattr(samples.Samples, "load", load_guarded)
