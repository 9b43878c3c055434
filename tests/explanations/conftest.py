import pytest

import kgmsa
from tests.helpers import CPU_FP32


@pytest.fixture
def train_run(tmp_path, demo_store, small_presets):
    """Return a function that trains a small model for one epoch and returns the run directory."""

    def train_one_epoch(store=demo_store, **options):
        return kgmsa.train(store, out=tmp_path / "run", epochs=1, **CPU_FP32, **options).path

    return train_one_epoch


@pytest.fixture(scope="session")
def kd_msa_run(tmp_path_factory, demo_store):
    settings = {"model": {"channels": 16, "layers": 1, "kan_channels": 8, "fusion_channels": 16}}
    output_directory = tmp_path_factory.mktemp("kd-run")
    return kgmsa.train(
        demo_store, "kd-msa", output_directory, epochs=1, set=settings, **CPU_FP32
    ).path


@pytest.fixture(scope="session")
def predictor(demo_run):
    return kgmsa.Predictor(demo_run, **CPU_FP32)
