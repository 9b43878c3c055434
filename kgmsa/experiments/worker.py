"""The code that runs in a worker process.

It imports torch only inside a task, so that the signal handlers are installed at start-up.
"""

import gc
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from kgmsa import registry
from kgmsa.experiments.tasks import call_isolated
from kgmsa.utils.logging import set_worker_prefix

_SIGNAL_INTERVAL_SECONDS = 0.1
_stop_requested = threading.Event()
#: Held while a task runs.
_task_lock = threading.Lock()


def initialize_worker(parent: Connection) -> None:
    """Interrupt the task on SIGINT, SIGTERM, a message from ``parent`` or that process's exit."""
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, _handle_stop_signal)
    threading.Thread(target=_monitor_parent, args=[parent], daemon=True).start()


def run_task(name: str, payload: bytes, device: str, thread_count: int) -> Any:
    """Return a pickled task's result. If it is interrupted, raise ``KeyboardInterrupt``."""
    with _task_lock:
        if _stop_requested.is_set():
            raise KeyboardInterrupt
        set_worker_prefix(f"[{name}] ")
        result = call_isolated(partial(_call_payload, payload, thread_count), device)
        gc.collect()  # reference cycles keep the model alive, and the next run needs its memory
        return result


def _call_payload(payload: bytes, thread_count: int, device: str) -> Any:
    # Imports create many permanent objects, which the collector would scan repeatedly.
    gc.disable()
    try:
        import torch

        function, classes = pickle.loads(payload)  # created by the parent process
    finally:
        gc.freeze()
        gc.enable()
    torch.set_num_threads(thread_count)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)  # else streams and CUDA graphs would be created on GPU 0
    for (registry_name, class_name), value in classes.items():
        getattr(registry, registry_name).register(class_name, value)
    return function(device)


def _handle_stop_signal(_signal_number: int, _frame: object) -> None:
    # Ctrl-C arrives twice, from the terminal and from the parent. During training, the
    # trainer's handler replaces this one and saves a checkpoint first.
    if not _stop_requested.is_set():
        _stop_requested.set()
        if _task_lock.locked():
            raise KeyboardInterrupt


def _interrupt_main_thread() -> None:
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)  # also interrupts a blocking system call


def _monitor_parent(parent: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            parent.recv_bytes()
            _interrupt_main_thread()
    # The pipe is closed, so the parent was killed and no shutdown request will arrive.
    while not _task_lock.acquire(timeout=_SIGNAL_INTERVAL_SECONDS):
        _interrupt_main_thread()
    os._exit(1)
