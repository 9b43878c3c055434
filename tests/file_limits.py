from contextlib import contextmanager

import pytest


@contextmanager
def limit_file_size(byte_count):
    """Apply ``ulimit -f`` to this process, so that larger writes are short, as on a full disk."""
    resource = pytest.importorskip("resource")
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)
