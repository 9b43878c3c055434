import errno
import os
import shutil
from contextlib import redirect_stdout
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
from safetensors.numpy import save_file

import kgmsa
from kgmsa.cli import main
from kgmsa.data.ragged import load_array
from kgmsa.errors import DataError
from kgmsa.features.cache import load_cached_features, save_cached_features
from kgmsa.pipeline import store_base
from kgmsa.utils.io import is_truncated_array, save_array, write_atomically, write_text
from tests.file_limits import limit_file_size
from tests.helpers import SMALL_DEMO, make_demo_records

PROCESS_MAPS = Path("/proc/self/maps")


@pytest.mark.parametrize("seed", range(10))
def test_save_array_matches_numpy_and_every_truncation_is_detected(seed, tmp_path):
    rng = np.random.default_rng(seed)
    array = rng.integers(0, 9, rng.integers(0, 6, rng.integers(1, 4))).T
    array = array.astype(rng.choice(["u1", "f4", "i8", "?", "U3"]))
    save_array(path := tmp_path / "actual.npy", array)
    np.save(tmp_path / "expected.npy", array)
    assert path.read_bytes() == (tmp_path / "expected.npy").read_bytes()
    assert not is_truncated_array(path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert is_truncated_array(path)


@pytest.mark.parametrize(
    "write_file",
    [
        lambda directory: np.save(directory / "x.npy", np.zeros(200)),
        lambda directory: save_array(directory / "x.npy", np.zeros(200)),
        lambda directory: save_file({"x": np.zeros(200)}, directory / "x.safetensors"),
        lambda directory: write_text(directory / "x.txt", "x" * 1600),
    ],
    ids=["np.save", "save_array", "safetensors", "text"],
)
def test_short_write_is_not_committed(write_file, tmp_path):
    output_directory = tmp_path / "output"
    with (
        pytest.raises(OSError) as raised,
        limit_file_size(1024),
        write_atomically(output_directory) as path,
    ):
        path.mkdir()
        write_file(path)
    assert raised.value.errno in (errno.EFBIG, errno.ENOSPC)
    assert raised.value.filename == str(output_directory) and not list(tmp_path.iterdir())


def test_failed_replacement_keeps_the_existing_file(tmp_path):
    write_text(path := tmp_path / "predictions.csv", "old")
    with pytest.raises(OSError, match="File too large"), limit_file_size(1024):
        write_text(path, "new" * 1000)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_overwrite_replaces_only_the_written_entries(tmp_path):
    for name in "base/old", "notes":
        write_text(tmp_path / name, "old")
    with write_atomically(tmp_path, overwrite=True) as temporary_directory:
        write_text(temporary_directory / "base/new", "new")
        assert (tmp_path / "base/old").exists()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["base", "new", "notes"]


def test_short_write_leaves_no_cache_entry(tmp_path):
    with limit_file_size(1024):
        save_cached_features(entry := tmp_path / "entry.npy", np.ones(200))
    assert not list(tmp_path.iterdir())
    save_cached_features(entry, np.ones(200))
    assert load_cached_features(entry).sum() == 200


@pytest.mark.parametrize("size", [0, 50, 1024])
def test_truncated_array_error_suggests_preprocess(size, tmp_path):
    save_array(path := tmp_path / "x.npy", np.ones(200))
    os.truncate(path, size)
    with pytest.raises(DataError, match=r"x\.npy is corrupt: it is truncated.*kgmsa preprocess"):
        load_array(path)


def test_preprocess_on_a_full_disk_prints_one_line(encoder, toy_knowledge, tmp_path, capsys):
    lexicon = toy_knowledge["knowledge"]["lexicon"]
    arguments = ["preprocess", "--dataset", "demo", "--encoder", str(encoder)]
    arguments += ["--set", f"knowledge.lexicon={lexicon}", "--out", str(tmp_path / "store")]
    with pytest.raises(SystemExit) as raised, limit_file_size(4096):
        main(arguments)
    assert raised.value.code == 1 and not list(tmp_path.iterdir())
    (line,) = capsys.readouterr().err.splitlines()
    assert "File too large" in line and str(tmp_path / "store") in line


def test_redirected_stdout_on_a_full_disk_prints_one_line(demo_store, tmp_path, capsys):
    with (tmp_path / "stdout").open("w") as file, redirect_stdout(file):
        with pytest.raises(SystemExit) as raised, limit_file_size(10):
            main(["info", str(demo_store)])
        assert file.closed  # so that the interpreter does not flush it again at exit
    (line,) = capsys.readouterr().err.splitlines()
    assert raised.value.code == 1 and "File too large" in line


@pytest.mark.skipif(not PROCESS_MAPS.exists(), reason="needs Linux's /proc")
def test_no_file_is_mapped_when_its_directory_is_renamed_or_deleted(
    encoder, toy_knowledge, make_store, tmp_path, monkeypatch
):
    checked_paths = []

    def add_mapping_check(function):
        def check_and_call(path, *arguments, **options):
            checked_paths.append(path)
            assert str(path) not in PROCESS_MAPS.read_text()
            return function(path, *arguments, **options)

        return check_and_call

    for module, name in (os, "replace"), (os, "rename"), (shutil, "rmtree"):
        monkeypatch.setattr(module, name, add_mapping_check(getattr(module, name)))
    kgmsa.preprocess("demo", out=tmp_path / "a", encoder=encoder, set=SMALL_DEMO | toy_knowledge)
    assert any(Path(path).parent == tmp_path for path in checked_paths)

    def raise_data_error(samples, recipes):
        raise DataError("injected failure")

    monkeypatch.setattr("kgmsa.data.store.fit_modality_statistics", raise_data_error)
    with pytest.raises(DataError, match="injected failure"):
        make_store(make_demo_records(8, 4, 4), out=tmp_path / "b")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize(
    "path_class, paths, expected",
    [
        (PurePosixPath, [], []),
        (PurePosixPath, ["/a/b/t.csv"], ["t.csv"]),
        (PurePosixPath, ["/a/t.csv", "/a/b/x.jpg"], ["t.csv", "b/x.jpg"]),
        (PurePosixPath, ["/a/c/x", "/b/c/x"], ["a/c/x", "b/c/x"]),
        (PureWindowsPath, [r"C:\a\t.csv", r"C:\a\b\x.jpg"], ["t.csv", "b/x.jpg"]),
        (PureWindowsPath, [r"C:\a\x.jpg", r"D:\a\x.jpg"], ["C:/a/x.jpg", "D:/a/x.jpg"]),
        (PureWindowsPath, [r"C:\x", r"\\nas\data\x"], ["C:/x", "//nas/data/x"]),
    ],
)
def test_input_file_names_across_drives(path_class, paths, expected):
    assert store_base.get_relative_names(list(map(path_class, paths))) == expected
