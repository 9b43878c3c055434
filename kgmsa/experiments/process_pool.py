"""Run tasks in parallel worker processes, each bound to one device.

The executor is joblib's loky. Like ``spawn``, it starts a new interpreter, as CUDA requires.
Unlike ``spawn``, it does not run the caller's script again, so no ``__main__`` guard is needed.
"""

import gc
import inspect
import multiprocessing
import re
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import cloudpickle
import torch
from joblib.externals.loky import ProcessPoolExecutor

from kgmsa import registry
from kgmsa.errors import ConfigError
from kgmsa.experiments.tasks import Failure, Task
from kgmsa.experiments.worker import initialize_worker, run_task
from kgmsa.utils.interrupts import defer_interrupts
from kgmsa.utils.logging import logger
from kgmsa.utils.pyg_templates import list_generated_modules

_POLL_SECONDS = 0.1
_THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"


def assign_devices(device: str, job_count: int, gpu_count: int) -> list[str]:
    """Return each worker's device: GPUs round-robin for ``auto`` and ``cuda``, else ``device``."""
    if device in ("auto", "cuda") and gpu_count:
        return [f"cuda:{index % gpu_count}" for index in range(job_count)]
    return ["cpu" if device == "auto" else device] * job_count


def divide_threads(thread_count: int, job_count: int) -> int:
    """Return the CPU threads per worker. It is the same for all, since it affects rounding."""
    return max(1, thread_count // job_count)


class _Worker:
    """An executor with one process, since a dead process fails all futures of its executor."""

    def __init__(self, device: str, thread_count: int) -> None:
        self.device, self._thread_count = device, thread_count
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)
        self._executor = self._create_executor()

    def _create_executor(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(
            max_workers=1,
            initializer=initialize_worker,
            initargs=(self._reader,),
            env=dict.fromkeys(_THREAD_VARIABLES, str(self._thread_count)),
        )

    def submit(self, task: Task) -> Future:
        arguments = task.name, _serialize_task(task), self.device, self._thread_count
        try:
            return self._executor.submit(run_task, *arguments)
        except BrokenExecutor:  # the process died while it was idle
            self._executor = self._create_executor()
            return self._executor.submit(run_task, *arguments)

    def request_stop(self) -> None:
        self._writer.send_bytes(b"stop")

    def shut_down(self, kill: bool = False) -> None:
        self._executor.shutdown(kill_workers=kill)
        self._reader.close()
        self._writer.close()


class ProcessPool:
    """Runs one task at a time on each of ``devices``. Create it with :func:`open_process_pool`."""

    def __init__(self, devices: list[str], thread_count: int, stop: threading.Event) -> None:
        self._devices, self._thread_count, self._stop = devices, thread_count, stop
        self._queue: deque[Task] = deque()
        self._workers: dict[int, _Worker] = {}
        self._running: dict[int, tuple[Task, Future]] = {}

    def submit(self, task: Task) -> None:
        """Queue a task. It starts during :meth:`iterate_completed`."""
        self._queue.append(task)

    def iterate_completed(self) -> Iterator[list[tuple[Task, Any]]]:
        """Yield the tasks that have completed, each with its return value or :class:`Failure`."""
        while self._queue or self._running:
            self._start_queued_tasks()
            wait(self._get_futures(), _POLL_SECONDS, FIRST_COMPLETED)
            if self._stop.is_set():
                raise KeyboardInterrupt
            indices = [index for index, (_, future) in self._running.items() if future.done()]
            if completed := [self._collect_result(index) for index in indices]:
                self._start_queued_tasks()  # avoid idle devices while the caller writes reports
                yield completed

    def shut_down(self) -> None:
        """Let running tasks save a checkpoint, then end all workers. Ctrl-C kills them instead."""
        try:
            if self._running:
                logger.info(
                    f"stopping {len(self._running)} run(s); press Ctrl-C to skip their checkpoints"
                )
            # The request is repeated, since library code may swallow a KeyboardInterrupt.
            while unfinished := wait(self._get_futures(), _POLL_SECONDS).not_done:
                for index, (_, future) in self._running.items():
                    if future in unfinished:
                        self._workers[index].request_stop()
        finally:
            kill = not all(future.done() for future in self._get_futures())
            with ThreadPoolExecutor(len(self._devices)) as threads:  # an exit takes about 1 s
                list(threads.map(lambda worker: worker.shut_down(kill), self._workers.values()))

    def _get_futures(self) -> list[Future]:
        return [future for _, future in self._running.values()]

    def _start_queued_tasks(self) -> None:
        for index, device in enumerate(self._devices):
            if self._queue and index not in self._running and not self._stop.is_set():
                if index not in self._workers:
                    self._workers[index] = _Worker(device, self._thread_count)
                task = self._queue.popleft()
                logger.info(f"{task.description}, on {device}")
                self._running[index] = task, self._workers[index].submit(task)

    def _collect_result(self, index: int) -> tuple[Task, Any]:
        task, future = self._running.pop(index)
        error = future.exception()
        if isinstance(error, BrokenExecutor | KeyboardInterrupt | SystemExit):
            self._workers.pop(index).shut_down()
            return task, Failure(_describe_worker_exit(error), f"{error!r}\n")
        result = future.result()
        if isinstance(result, Failure) and self._devices[index] != "cpu":
            # After a device-side error, every later call in the same CUDA context fails.
            self._workers.pop(index).shut_down()
        return task, result


@contextmanager
def open_process_pool(device: str, job_count: int) -> Iterator[ProcessPool]:
    """Yield a pool of ``job_count`` workers. Ctrl-C and SIGTERM raise ``KeyboardInterrupt``."""
    devices = assign_devices(device, job_count, torch.cuda.device_count())
    thread_count = divide_threads(torch.get_num_threads(), job_count)
    # Release the GPU memory of the dry runs, which the workers need.
    gc.collect()
    torch.cuda.empty_cache()
    with defer_interrupts() as stop, warnings.catch_warnings():
        # Between tasks, loky restarts a worker whose memory usage grew, e.g. for a larger model.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        pool = ProcessPool(devices, thread_count, stop)
        try:
            yield pool
        finally:
            pool.shut_down()


def _describe_worker_exit(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "the worker process was stopped by SIGINT or SIGTERM"
    if isinstance(error, SystemExit):
        return f"the worker process called sys.exit({error.code!r})"
    exit_code = re.search(r"\w+\(-?\d+\)", str(error))  # such as SIGKILL(-9)
    suffix = f" with {exit_code[0]}" if exit_code else ""
    return f"the worker process died{suffix}; if it ran out of memory, reduce --jobs"


def _serialize_task(task: Task) -> bytes:
    """Pickle a task's function, with the classes that a new process could not look up by name.

    Such classes are registered at run time, or defined in ``__main__`` (a script or notebook).
    """
    names = set(_iterate_strings(task.settings))
    classes = {
        (registry_name, name): entries[name]
        for registry_name, entries in vars(registry).items()
        if isinstance(entries, registry.Registry)
        for name in names
        if name in entries or name.startswith("__main__:")
    }
    for component in filter(inspect.isclass, classes.values()):
        for base in component.__mro__:
            for module in list_generated_modules(base):
                cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps((task.function, classes))
    except Exception as error:  # a user's __reduce__ may raise any type
        raise ConfigError(
            f"{task.name} cannot be sent to a worker process ({error}); "
            "define its classes in an importable module, or use jobs=1"
        ) from error


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
