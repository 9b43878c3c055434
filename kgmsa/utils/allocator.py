"""Tune glibc's allocator for the duration of a loop over batches."""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_RETAINING_OPTIONS = {_M_TRIM_THRESHOLD: 2**31 - 1, _M_MMAP_MAX: 0}
# Any mallopt call permanently disables glibc's dynamic adjustment of the two thresholds. These are
# the values that it reaches in a process that frees large blocks, and the default M_MMAP_MAX.
_DEFAULT_OPTIONS = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16}

_lock = threading.Lock()
_active_context_count = 0


@contextmanager
def retain_freed_memory(trim_on_exit: bool = False) -> Iterator[None]:
    """Make glibc reuse freed blocks, which avoids page faults for each batch's tensors.

    Contexts may nest, or overlap in several threads; the last to exit resets the allocator.

    Args:
        trim_on_exit: Also return the retained memory to the operating system.
    """
    global _active_context_count
    if (libc := _load_tunable_libc()) is None:
        yield
        return
    with _lock:
        _active_context_count += 1
        _set_options(libc, _RETAINING_OPTIONS)
    try:
        yield
    finally:
        with _lock:
            _active_context_count -= 1
            if not _active_context_count:
                _set_options(libc, _DEFAULT_OPTIONS)
                if trim_on_exit:
                    libc.malloc_trim(0)


@cache
def _load_tunable_libc() -> ctypes.CDLL | None:
    """Return glibc, or ``None`` for another libc or if the environment sets a malloc option."""
    # The options cannot be read back, so the user's values could not be restored.
    names = " ".join([*os.environ, os.environ.get("GLIBC_TUNABLES", "")])
    is_tuned = re.search(r"malloc[._](trim|mmap)_", names, re.IGNORECASE)
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not is_tuned else None


def _set_options(libc: ctypes.CDLL, options: dict[int, int]) -> None:
    for option, value in options.items():
        libc.mallopt(option, value)
