"""Synthetic copies of both sarcasm corpora, and a loopback server that serves them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kgmsa.datasets.download import FileChecksum
from kgmsa.datasets.tweet_files import MMSD2, TWITTER2019
from kgmsa.registry import READERS

LARGE_ID = 2**53 + 1


def encode_literal_lines(*rows):
    return "".join(f"{row!r}\r\n" for row in rows).encode()


def encode_json_entries(*rows):
    keys = ("image_id", "text", "label")
    return json.dumps([dict(zip(keys, row, strict=True)) for row in rows]).encode()


PUBLISHED_FILES = {
    "twitter2019": {
        "text/train.txt": encode_literal_lines(
            ["11", " what a  lovely queue … ", 1],
            ["12", "it 's a no-joke climb", 0],
            ["13", "great parking # sarcasm", 1],
            ["14", "new post <url>", 0],
        ),
        "text/valid2.txt": encode_literal_lines(["21", "soup for lunch", 1, 0]),
        "text/test2.txt": encode_literal_lines(["31", "more rain , hooray", 0, 1]),
        "extract/extract_all": encode_literal_lines(
            *([str(key), "sky", f"thing{key}"] for key in (11, 12, 13, 14, 21, 31, LARGE_ID))
        ),
    },
    "mmsd2": {
        "text_json_final/train.json": encode_json_entries(
            (11, "a queue", 1), (LARGE_ID, "a joke", 0)
        ),
        "text_json_final/valid.json": encode_json_entries((21, "soup for lunch", 0)),
        "text_json_final/test.json": encode_json_entries((31, "more rain", 1)),
    },
}


class MockRequestHandler(BaseHTTPRequestHandler):
    """Responds with the bytes registered for a path, or calls the registered function."""

    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        response = self.server.responses.get(name)
        if response is None:
            self.send_error(404)
        elif callable(response):
            response(self)
        else:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(response)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockRequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.responses, server.requests = {}, []
        threading.Thread(target=server.serve_forever, args=(0.002,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def published_files(server, monkeypatch):
    """Serve the synthetic files, and patch the pinned checksums to match them."""
    for source, files in zip((TWITTER2019, MMSD2), PUBLISHED_FILES.values(), strict=True):
        server.responses.update(files)
        for name, content in files.items():
            monkeypatch.setitem(source.checksums, name, FileChecksum.from_bytes(content))
    return PUBLISHED_FILES


@pytest.fixture
def write_corpus(published_files, tmp_path):
    """Return a function that writes a corpus's synthetic files and returns their directory."""

    def write_corpus(corpus, directory=None):
        raw = tmp_path / (directory or corpus)
        for name, content in published_files[corpus].items():
            (raw / name).parent.mkdir(parents=True, exist_ok=True)
            (raw / name).write_bytes(content)
        return raw

    return write_corpus


@pytest.fixture
def read_corpus(server):
    """Read a corpus with every mirror set to the loopback server."""

    def read_corpus(corpus, raw, **options):
        reader = READERS[corpus]
        mirrors = {key: server.url for key in vars(reader.Options()) if key.endswith("mirror")}
        return reader(reader.Options(**mirrors | options)).read(raw)

    return read_corpus
