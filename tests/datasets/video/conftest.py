import pickle

import pytest

from kgmsa.datasets.video import Mosi
from kgmsa.errors import DataError


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file, and pickles any other content."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = content.encode()
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return path

    return write_file


@pytest.fixture
def read_corpus():
    """Return a function that reads a path as ``(records, corpus)``."""

    def read_corpus(raw, reader=Mosi):
        corpus = reader().read(raw)
        return list(corpus.records), corpus

    return read_corpus


@pytest.fixture
def get_read_error(read_corpus):
    """Return a function that expects a one-line ``DataError`` and returns its message."""

    def get_read_error(raw, reader=Mosi):
        with pytest.raises(DataError) as exc_info:
            read_corpus(raw, reader)
        assert "\n" not in str(exc_info.value)
        return str(exc_info.value)

    return get_read_error
