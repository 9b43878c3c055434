"""A file lock that prevents concurrent training in one directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kgmsa.errors import RunError


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock ``directory``, or raise ``RunError`` if another process holds the lock."""
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise RunError(f"another process is training in {directory}") from error
    with lock:
        yield
