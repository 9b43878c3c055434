import errno
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import kgmsa
from kgmsa.errors import ConfigError, RunError
from kgmsa.experiments import process_pool, search, tasks
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.experiments.process_pool import assign_devices, divide_threads, open_process_pool
from kgmsa.experiments.tasks import Failure, Task, call_isolated
from kgmsa.registry import MODELS
from kgmsa.training.checkpoints import has_checkpoint_or_weights
from tests.experiments.models import DOUBLED, FAST_OPTIONS, POOLED, MeanPoolingModel
from tests.forkserver import call_with_stderr_file, get_forkserver_context

ROOT = Path(__file__).parents[2]
SPACE = {"learning_rate": {"low": 1e-4, "high": 1e-3, "log": True}}
SEARCH_OPTIONS = FAST_OPTIONS | {"epochs": 2, "space": SPACE, "trials": 7, "modalities": "audio"}

#: Has no __main__ guard. Its model sends SIGTERM to the main process, which forwards it.
TERMINATED_SCRIPT = f"""
import os, signal, sys, time
import kgmsa
from tests.experiments.models import MeanPoolingModel

class Terminating(MeanPoolingModel):
    def loss(self, output, targets):
        print(os.getpid(), flush=True)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1)
        return super().loss(output, targets)

print("started", flush=True)
options = {FAST_OPTIONS | {"epochs": 50, "set": ["patience=50"]}}
kgmsa.compare(sys.argv[1], "__main__:Terminating", sys.argv[2], seeds=1, jobs=2, **options)
"""
#: Its task kills the main process, and reports whether it is then interrupted.
KILLED_SCRIPT = """
import os, signal, time
from kgmsa.experiments.process_pool import open_process_pool
from kgmsa.experiments.tasks import Task
from kgmsa.utils.interrupts import defer_interrupts

def kill_parent(device):
    with defer_interrupts() as stop:
        os.kill(os.getppid(), signal.SIGKILL)
        print("interrupted:", stop.wait(60), flush=True)

with open_process_pool("cpu", 2) as pool:
    pool.submit(Task(0, "name", "description", kill_parent))
    list(pool.iterate_completed())
"""


def run_script(directory, source, *arguments):
    """Return once every process that inherited stdout has exited, so an orphan is a timeout."""
    (script := directory / "script.py").write_text(source)
    return subprocess.run(
        [sys.executable, script, *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=180,
    )


@pytest.fixture
def forked_worker_log(tmp_path_factory, monkeypatch):
    """Fork the workers from the fork server, and return the file that receives their stderr.

    The tests that call ``run_script`` start new interpreters.
    """
    path = tmp_path_factory.mktemp("workers") / "stderr"
    executor_class = process_pool.ProcessPoolExecutor

    def create_executor(initializer, **options):
        initializer = partial(call_with_stderr_file, path, initializer)
        return executor_class(context=get_forkserver_context(), initializer=initializer, **options)

    monkeypatch.setattr(process_pool, "ProcessPoolExecutor", create_executor)
    return path


class ShuffledExecutor:
    """Completes tasks in a seeded random order, pickling them as a process pool does."""

    def __init__(self, seed, interrupt_at=None):
        self.random, self.interrupt_at = random.Random(seed), interrupt_at
        self.queue, self.max_queue_length = [], 0

    def submit(self, task):
        self.queue.append(task)
        self.max_queue_length = max(self.max_queue_length, len(self.queue))

    def iterate_completed(self):
        while self.queue:
            task = self.queue.pop(self.random.randrange(len(self.queue)))
            result = call_isolated(pickle.loads(pickle.dumps(task.function)), "cpu")
            if task.name == self.interrupt_at:
                raise KeyboardInterrupt
            yield [(task, pickle.loads(pickle.dumps(result)))]


@pytest.fixture
def tune_with_executor(demo_store, monkeypatch):
    monkeypatch.setattr(search, "_SAMPLER_STARTUP_TRIALS", 2)
    monkeypatch.setattr(search, "_PRUNER_STARTUP_TRIALS", 1)

    def tune(executor, output_directory, **options):
        monkeypatch.setattr(ExperimentOptions, "open_executor", lambda _: nullcontext(executor))
        return kgmsa.tune(demo_store, POOLED, output_directory, **SEARCH_OPTIONS | options)

    return tune


@pytest.mark.parametrize(
    "device, job_count, gpu_count, expected",
    [
        ("auto", 2, 0, ["cpu", "cpu"]),
        ("cpu", 2, 4, ["cpu", "cpu"]),
        ("auto", 2, 4, ["cuda:0", "cuda:1"]),
        ("cuda", 3, 2, ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda:1", 3, 2, ["cuda:1"] * 3),
    ],
)
def test_assign_devices(device, job_count, gpu_count, expected):
    assert assign_devices(device, job_count, gpu_count) == expected


def test_gpu_loads_are_balanced_and_threads_are_not_oversubscribed():
    for job_count, resource_count in itertools.product(range(1, 20), range(1, 10)):
        counts = Counter(assign_devices("auto", job_count, resource_count))
        loads = [counts[f"cuda:{index}"] for index in range(resource_count)]
        assert sum(loads) == job_count and max(loads) - min(loads) <= 1
        thread_count = divide_threads(resource_count, job_count)
        assert job_count <= thread_count * job_count <= max(resource_count, job_count)
        assert (thread_count + 1) * job_count > resource_count


def test_parallel_table_equals_serial_table(
    finished_study, demo_store, tmp_path, monkeypatch, forked_worker_log
):
    thread_count = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2 * thread_count)
    study = kgmsa.compare(demo_store, [POOLED, DOUBLED], tmp_path, seeds=2, jobs=2, **FAST_OPTIONS)
    tables = (result.table.drop(columns="train_seconds") for result in (study, finished_study))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert study.summary.models[1].differences == finished_study.summary.models[1].differences
    assert not (tmp_path / "runs").exists()
    assert '"jobs"' not in (plan := (tmp_path / "study.json").read_text()) and "--jobs" not in plan
    assert f"\n[{DOUBLED}, seed 1] epoch 1/1: loss" in forked_worker_log.read_text()


def test_killed_worker_fails_only_its_own_task(forked_worker_log, tmp_path, monkeypatch):
    marker = tmp_path / "replacement-started"

    def wait_for_replacement(_):
        deadline = time.monotonic() + 120
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return marker.exists()

    def get_registered_model(_):
        from kgmsa.registry import MODELS

        marker.touch()
        return MODELS["local"].__name__

    functions = {
        "concurrent": wait_for_replacement,
        "killed": lambda _: os.kill(os.getpid(), signal.SIGKILL),
        "registered": get_registered_model,
        "raises": lambda _: 1 / 0,
    }
    monkeypatch.setitem(MODELS._components, "local", type("Local", (), {}))
    with open_process_pool("cpu", 2) as pool:
        for name, function in functions.items():
            pool.submit(Task(name, name, name, function, {"model": {"name": "local"}}))
        results = {task.key: result for batch in pool.iterate_completed() for task, result in batch}
    assert results["concurrent"] is True and results["registered"] == "Local"
    assert "the worker process died" in results["killed"].message
    assert results["raises"].message == "ZeroDivisionError: division by zero"
    assert "in <lambda>" in results["raises"].traceback


def test_sigterm_checkpoints_runs_of_an_unguarded_script(demo_store, tmp_path):
    process = run_script(tmp_path, TERMINATED_SCRIPT, demo_store, tmp_path / "study")
    assert process.returncode and "same command to resume" in process.stderr, process.stderr
    first_line, *worker_pids = process.stdout.split()
    assert first_line == "started" and "started" not in worker_pids
    with pytest.raises(ProcessLookupError):
        os.kill(int(worker_pids[0]), 0)
    (run_directory,) = tmp_path.glob("study/runs/*")
    assert (
        has_checkpoint_or_weights(run_directory)
        and not (run_directory / "model.safetensors").exists()
    )
    assert not (tmp_path / "study/failures.log").exists()


def test_worker_exits_when_the_main_process_is_killed(tmp_path):
    process = run_script(tmp_path, KILLED_SCRIPT)
    assert (process.returncode, process.stdout) == (-signal.SIGKILL, "interrupted: True\n")


def test_search_does_not_depend_on_completion_order_or_restarts(tune_with_executor, tmp_path):
    executor = ShuffledExecutor(seed=0)
    expected = tune_with_executor(executor, tmp_path / "first", jobs=3).table
    assert executor.max_queue_length == 3 and set(expected["state"]) == {"complete", "pruned"}
    with pytest.raises(KeyboardInterrupt):
        tune_with_executor(
            ShuffledExecutor(seed=1, interrupt_at="trial 4"), tmp_path / "second", jobs=3
        )
    resumed = tune_with_executor(ShuffledExecutor(seed=2), tmp_path / "second", jobs=3).table
    pd.testing.assert_frame_equal(resumed, expected, check_exact=True)


def test_unfinished_trial_resumes_with_different_job_count(tune_with_executor, tmp_path):
    options = {"trials": 4, "epochs": 1}
    with pytest.raises(KeyboardInterrupt):
        tune_with_executor(
            ShuffledExecutor(seed=0, interrupt_at="trial 3"), tmp_path, jobs=3, **options
        )
    learning_rate = kgmsa.info(tmp_path / "runs/trial-3").config["learning_rate"]
    result = tune_with_executor(tasks.SerialExecutor("cpu"), tmp_path, jobs=1, **options)
    assert not result.failures and result.table["learning_rate"][3] == learning_rate


def test_full_disk_stops_all_tasks_but_other_errors_do_not():
    def raise_write_error(code):
        try:
            raise OSError(code, os.strerror(code))
        except OSError:
            raise RunError("cannot write") from None

    assert isinstance(call_isolated(lambda _: raise_write_error(errno.EACCES), "cpu"), Failure)
    with pytest.raises(RunError, match="cannot write"):
        call_isolated(lambda _: raise_write_error(errno.ENOSPC), "cpu")


def test_unpicklable_model_is_a_config_error(demo_store, tmp_path, monkeypatch):
    monkeypatch.setitem(
        MODELS._components, "local", type("Local", (MeanPoolingModel,), {"x": threading.Lock()})
    )
    MODELS["local"].__module__ = "__main__"
    with pytest.raises(ConfigError, match="local, seed 0 cannot be sent to a worker process"):
        kgmsa.compare(demo_store, "local", tmp_path, seeds=1, jobs=2, **FAST_OPTIONS)


@pytest.mark.parametrize("jobs", [0, -1, 1.5, "2"])
@pytest.mark.parametrize("command", ["ablate", "tune"])
def test_invalid_job_count_is_rejected(command, jobs, demo_store):
    with pytest.raises(ConfigError, match="jobs must be an integer of at least 1"):
        getattr(kgmsa, command)(demo_store, jobs=jobs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_jobs_use_every_gpu_and_match_the_serial_study(demo_store, tmp_path, capfd):
    gpu_count, models = torch.cuda.device_count(), ["mmkt", "kd-msa"]
    options = {"seeds": max(2, gpu_count), "epochs": 2, "device": "cuda"}
    serial = kgmsa.compare(demo_store, models, tmp_path / "serial", **options)
    capfd.readouterr()
    parallel = kgmsa.compare(demo_store, models, tmp_path / "jobs", jobs=2 * gpu_count, **options)
    log = capfd.readouterr().err
    assert not parallel.failures and len(parallel.table) == len(serial.table)
    for index in range(gpu_count):
        assert f"on cuda:{index} in " in log
    # GPU kernels are not deterministic.
    assert parallel.table["mae"].tolist() == pytest.approx(serial.table["mae"].tolist(), abs=0.1)
    device = f"cuda:{gpu_count - 1}"
    tuned = kgmsa.tune(
        demo_store, "mmkt", tmp_path / "search", trials=3, jobs=2, epochs=1, device=device
    )
    assert tuned.table["state"].tolist() == ["complete"] * 3
    assert capfd.readouterr().err.count(f"on {device} in ") == 3
