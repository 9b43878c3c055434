"""A run or trial as a task, and the executor that runs tasks in the calling process."""

import gc
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from kgmsa.errors import DataError, KgmsaError
from kgmsa.utils.io import get_out_of_space_errno
from kgmsa.utils.logging import logger


class StoreChangedError(DataError):
    """``preprocess`` modified the store during a study or search."""


@dataclass(frozen=True)
class Task:
    """One run or trial.

    Args:
        key: Identifies the task in its result. It stays in the parent process.
        name: Prefixes a worker's log messages.
        description: Logged when the task starts.
        function: Called with the device name. It and its return value must be picklable.
        settings: The run's nested settings, which name the classes that a worker needs.
    """

    key: Any
    name: str
    description: str
    function: Callable[[str], Any]
    settings: Any = None


@dataclass(frozen=True)
class Failure:
    """The one-line message and the traceback of a task that failed."""

    message: str
    traceback: str

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Format ``error`` and its notes, naming its type unless it is a ``KgmsaError``."""
        prefix = "" if isinstance(error, KgmsaError) else f"{type(error).__name__}: "
        message = "; ".join([f"{prefix}{error}", *getattr(error, "__notes__", ())])
        return cls(" ".join(message.split()), "".join(traceback.format_exception(error)))


def call_isolated(function: Callable[[str], Any], device: str) -> Any:
    """Return ``function(device)``, or a :class:`Failure` if it raises.

    ``KeyboardInterrupt``, a changed store and a full disk propagate, since they affect all tasks.
    """
    try:
        return function(device)
    except Exception as error:
        if isinstance(error, StoreChangedError) or get_out_of_space_errno(error):
            raise
        return Failure.from_exception(error)


class SerialExecutor:
    """Runs tasks in submission order in the calling process, on ``device``."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._queue: deque[Task] = deque()

    def submit(self, task: Task) -> None:
        """Queue a task. It starts during :meth:`iterate_completed`."""
        self._queue.append(task)

    def iterate_completed(self) -> Iterator[list[tuple[Task, Any]]]:
        """Yield each task with its return value or :class:`Failure`, until the queue is empty."""
        while self._queue:
            task = self._queue.popleft()
            logger.info(task.description)
            result = call_isolated(task.function, self._device)
            gc.collect()  # reference cycles keep the model alive, and the next run needs its memory
            yield [(task, result)]
