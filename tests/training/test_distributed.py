"""Distributed training with two CPU processes on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa.errors import ConfigError
from kgmsa.registry import MODELS
from tests.forkserver import run_ranks
from tests.helpers import CPU_FP32, have_equal_weights
from tests.training.distributed_worker import (
    ABLATIONS,
    CLASS_WEIGHT_SETTINGS,
    SETTINGS,
    DeterministicMMKT,
)

ROOT = Path(__file__).parents[2]
#: A forked process skips the exit handlers, which destroy the process group and write the report.
WORKER_PROGRAM = """
import atexit, os, sys
from tests.training.distributed_worker import main

main(sys.argv[1], int(os.environ["RANK"]))
atexit._run_exitfuncs()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def get_loopback_environment():
    return {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def run_accelerate_launch(*arguments, cwd):
    """With ``--multi_gpu``, Accelerate starts the processes through ``torchrun``."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    command += ["--num_processes", "2"]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", find_free_port()]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | get_loopback_environment()
    result = subprocess.run(
        [*command, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, encoder, toy_knowledge):
    directory = tmp_path_factory.mktemp("distributed") / "work"
    sizes = {"reader": {"train": 17, "valid": 7, "test": 4}}
    kgmsa.preprocess("demo", out=directory / "store", encoder=encoder, set=sizes | toy_knowledge)
    return directory


@pytest.fixture(scope="module")
def reports(work_directory):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    environment = address | get_loopback_environment()
    with chdir(work_directory):
        run_ranks(WORKER_PROGRAM, "store", world_size=2, environment=environment)
    return [json.loads((work_directory.parent / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_two_processes_match_single_process(work_directory, reports, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS._components, "deterministic", DeterministicMMKT)
    distributed_run = work_directory / "deterministic"
    runs = (
        distributed_run,
        kgmsa.train(work_directory / "store", "deterministic", tmp_path, **SETTINGS).path,
    )
    actual, expected = (
        pd.read_csv(run / "history.csv")[["train_loss", "valid_mae"]] for run in runs
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    actual, expected = (
        kgmsa.predict(run, data=work_directory / "store", **CPU_FP32).table for run in runs
    )
    np.testing.assert_allclose(actual["prediction"], expected["prediction"], atol=1e-3)


def test_class_weights_match_single_process(work_directory, reports, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS._components, "deterministic", DeterministicMMKT)
    kgmsa.train(
        work_directory / "store", "deterministic", tmp_path, set=CLASS_WEIGHT_SETTINGS, **CPU_FP32
    )
    actual, expected = (
        pd.read_csv(run / "history.csv")[["train_loss", "valid_uar"]]
        for run in (work_directory / "weighted", tmp_path)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_validation_counts_each_sample_once(work_directory, reports):
    ids = kgmsa.Store(work_directory / "store").dataset("valid").ids
    for rank_zero_ids, rank_one_ids in zip(
        *(report["validated"] for report in reports), strict=True
    ):
        assert rank_zero_ids and rank_one_ids and rank_zero_ids + rank_one_ids == ids
    run = work_directory / reports[0]["uninterrupted"]
    metrics = kgmsa.evaluate(run, split="valid", **CPU_FP32).metrics
    assert metrics == pytest.approx(kgmsa.info(run).validation, abs=1e-5)


def test_validation_uses_the_saved_running_statistics(work_directory, reports):
    metrics = kgmsa.evaluate(work_directory / "probe", split="valid", **CPU_FP32).metrics
    assert metrics == pytest.approx(kgmsa.info(work_directory / "probe").validation, abs=1e-5)


def test_only_rank_zero_writes_files(work_directory, reports):
    rank_zero_writes, rank_one_writes = (
        [path for path in report["writes"] if path.startswith(str(work_directory))]
        for report in reports
    )
    assert rank_zero_writes and not rank_one_writes
    assert reports[0]["uninterrupted"] == reports[1]["uninterrupted"] == "runs/demo-mmkt-1"


def test_signal_stops_all_ranks_and_resume_matches_uninterrupted_run(work_directory, reports):
    assert all(report["stopped"] for report in reports)
    assert have_equal_weights(
        work_directory / "resumed", work_directory / reports[0]["uninterrupted"]
    )


def test_rank_zero_error_propagates_to_all_ranks(reports):
    assert all("resumed already exists" in report["error"] for report in reports)


def test_process_group_is_destroyed_at_exit_after_shared_error(reports):
    assert not any(report["connected_at_exit"] for report in reports)


@pytest.mark.parametrize("name", ABLATIONS)
def test_models_with_unused_parameters_train(name, work_directory, reports):
    assert np.isfinite(kgmsa.evaluate(work_directory / name).metrics["mae"])


def test_accelerate_launch_runs_train_command(work_directory):
    options = "--data", "store", "--out", "launched", "--epochs", "1", "--device", "cpu"
    result = run_accelerate_launch("-m", "kgmsa", "train", *options, cwd=work_directory)
    assert result.stderr.count("in 2 processes") == result.stderr.count("epoch 1/1") == 1
    assert result.stdout == f"{kgmsa.info(work_directory / 'launched')}\n".replace(
        f"{work_directory}/launched", "launched"
    )


def test_world_size_without_rank_raises_config_error(demo_store, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ConfigError, match="init_process_group failed with WORLD_SIZE=2"):
        kgmsa.train(demo_store)
