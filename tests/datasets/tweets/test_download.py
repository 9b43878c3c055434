import threading
from logging.handlers import BufferingHandler
from pathlib import Path

import pooch
import pytest

from kgmsa.datasets import download
from kgmsa.datasets.tweet_files import TWITTER2019
from kgmsa.errors import DataError

TRAIN_FILE = "text/train.txt"


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def disconnect_mid_chunk(handler):
    handler.send_response(200)
    handler.send_header("Transfer-Encoding", "chunked")
    handler.end_headers()
    handler.wfile.write(b"ff\r\n['11'")


def test_missing_files_are_downloaded_once(read_corpus, server, published_files, tmp_path):
    raw = tmp_path / "not" / "there"
    downloaded = read_corpus("twitter2019", raw)
    assert read_files(raw) == published_files["twitter2019"]
    assert read_corpus("twitter2019", raw) == downloaded
    assert sorted(server.requests) == sorted(published_files["twitter2019"])


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda content: content[:20], "does not match the known hash"),
        (lambda content: content + b"x" * 1000, "more than the file's"),
        (lambda content: content.replace(b"queue", b"quiet"), "does not match the known hash"),
        (
            lambda content: b"\n<!DOCTYPE html><title>Sign in</title>",
            "does not match the known hash",
        ),
        (lambda content: None, "404"),
        (lambda content: disconnect_mid_chunk, "IncompleteRead|ended prematurely"),
        (lambda content: lambda handler: threading.Event().wait(1), "timed out"),
    ],
)
def test_failed_download_leaves_no_files(
    read_corpus, server, published_files, tmp_path, monkeypatch, corrupt, expected_message
):
    if expected_message == "timed out":
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    server.responses[TRAIN_FILE] = corrupt(server.responses[TRAIN_FILE])
    with pytest.raises(DataError, match=expected_message) as exc_info:
        read_corpus("twitter2019", tmp_path / "raw")
    message = str(exc_info.value)
    assert str(tmp_path / "raw" / TRAIN_FILE) in message
    assert f"{TWITTER2019.url}/{TRAIN_FILE}" in message
    assert "\n" not in message
    assert not list(tmp_path.iterdir())


def test_download_has_default_permissions_and_no_pooch_log(read_corpus, published_files, tmp_path):
    log_handler = BufferingHandler(capacity=100)
    pooch.get_logger().addHandler(log_handler)
    try:
        read_corpus("twitter2019", tmp_path / "raw")
    finally:
        pooch.get_logger().removeHandler(log_handler)
    assert not log_handler.buffer and not pooch.get_logger().disabled
    (reference := tmp_path / "reference").touch()
    assert (tmp_path / "raw" / TRAIN_FILE).stat().st_mode == reference.stat().st_mode


def test_invalid_mirror_url_is_reported(read_corpus, tmp_path):
    with pytest.raises(DataError, match="from elsewhere failed"):
        read_corpus("twitter2019", tmp_path, mirror="elsewhere")


def test_modified_file_is_read_reported_and_not_replaced(read_corpus, write_corpus, server):
    raw = write_corpus("twitter2019")
    (raw / TRAIN_FILE).write_text("['12', 'edited text', 1]\n")
    original_files = read_files(raw)
    corpus = read_corpus("twitter2019", raw)
    assert corpus.records[0].text == "edited text"
    assert [note for note in corpus.notes if "published checksum" in note] == [
        f"{raw / TRAIN_FILE} does not match the published checksum; reading it anyway"
    ]
    assert read_files(raw) == original_files
    assert not server.requests


def test_files_in_flat_directory_are_found(read_corpus, write_corpus, server):
    raw = write_corpus("twitter2019")
    expected = read_corpus("twitter2019", raw).records
    for name in read_files(raw):
        (raw / name).rename(raw / Path(name).name)
    assert read_corpus("twitter2019", raw).records == expected
    assert not server.requests


def test_html_file_is_rejected(read_corpus, write_corpus):
    raw = write_corpus("twitter2019")
    (raw / TRAIN_FILE).write_text("<html><body>train.txt</body></html>")
    with pytest.raises(DataError, match=r"train\.txt is an HTML page; replace it with https://"):
        read_corpus("twitter2019", raw)


def test_dangling_symlink_target_is_not_created(read_corpus, write_corpus, tmp_path):
    raw = write_corpus("twitter2019")
    (raw / TRAIN_FILE).unlink()
    (raw / TRAIN_FILE).symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=r"cannot read .*train\.txt"):
        read_corpus("twitter2019", raw)
    assert not (tmp_path / "unmounted").exists()


def test_unwritable_download_path_is_reported(read_corpus, write_corpus):
    raw = write_corpus("mmsd2")
    (raw / "extract").write_text("a file at the path of the directory")
    with pytest.raises(DataError, match=r"extract_all is missing .*--set reader\.vision=none"):
        read_corpus("mmsd2", raw)
