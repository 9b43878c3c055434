"""Defer SIGINT and SIGTERM until the current training step has finished."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second SIGINT interrupts immediately."""
    stop_requested = threading.Event()

    def handle_signal(signal_number: int, _frame: object) -> None:
        # A job scheduler's SIGTERM arrives twice if a launcher forwards it.
        if stop_requested.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_requested.set()

    # Python allows signal handlers in the main thread only.
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in signals
    }
    try:
        yield stop_requested
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        # A signal in a run's last step must still stop the caller from starting the next run.
        if stop_requested.is_set():
            raise KeyboardInterrupt
