import subprocess
import sys

import numpy as np
import pytest

from kgmsa.datasets.video import Mosei, Mosi, Sims, SimsV2
from kgmsa.testing.mmsa_files import write_mmsa_file

TABLE = "video_id,clip_id,text,label,mode\nv,1,fine,1,train\n"
CLIPS = [((["fine"], np.ones((1, 2)), np.ones((1, 2))), 1.0, "v[0]")]


@pytest.fixture
def create_files(tmp_path, write_file):
    def create_files(names):
        for name in names.split():
            write_file(name, TABLE if name.endswith(".csv") else {"train": CLIPS})
        return tmp_path

    return create_files


@pytest.mark.parametrize(
    ("reader", "expected", "other_files"),
    [
        (Mosi, "MOSI/Processed/unaligned_50.pkl", "MOSI/Processed/aligned_50.pkl MOSI/label.csv"),
        (Mosi, "aligned_50.pkl", "train.pkl extra.pkl ._unaligned_50.pkl"),
        (Mosi, "mosi.pkl", "mosei.pkl MOSEI/unaligned_50.pkl"),
        (Mosei, "mosei/label.csv", "mosi/label.csv other/aligned_50.pkl"),
        (Sims, "SIMS/unaligned_39.pkl", "CH-SIMS_v2/sims_unaligned.pkl SIMSv2/unaligned.pkl"),
        (SimsV2, "ch-simsv2s/meta.csv", "SIMS/unaligned_39.pkl"),
    ],
)
def test_file_selection_in_directory(create_files, read_corpus, reader, expected, other_files):
    directory = create_files(f"{expected} {other_files}")
    assert read_corpus(directory, reader)[1].files == [directory / expected]


def test_file_selection_is_reported(create_files, read_corpus):
    _, corpus = read_corpus(create_files("aligned_50.pkl unaligned_50.pkl"))
    assert corpus.notes[0].startswith("read unaligned_50.pkl, not aligned_50.pkl")


def test_files_named_after_splits_are_read_together(tmp_path, write_file, read_corpus):
    for name in "train", "dev", "test":
        write_file(f"{name}.pkl", CLIPS)
    records, corpus = read_corpus(tmp_path)
    assert sorted(record.split for record in records) == ["test", "train", "valid"]
    assert len(corpus.files) == 3


@pytest.mark.parametrize(
    "names", ["a.pkl b.pkl", "x/train.pkl y/dev.pkl", "dev.pkl valid.pkl", "label.csv meta.csv"]
)
def test_ambiguous_selection_error_lists_candidates(create_files, get_read_error, names):
    message = get_read_error(create_files(names))
    assert all(name in message for name in ["choose one", *names.split()])


def test_magic_bytes_take_precedence_over_suffix(write_file, read_corpus):
    assert read_corpus(write_file("download", {"test": CLIPS}))[0][0].split == "test"


def test_records_are_loaded_lazily(write_file):
    path = write_file("a.pkl", {"train": CLIPS})
    corpus = Mosi().read(path)
    write_file("a.pkl", {"test": CLIPS})
    assert [record.split for record in corpus.records] == ["test"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "is a web page"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04", "is an archive"),
        (b"\x80\x04}\x94(", "truncated"),
        (b"404: Not Found", "not a pickle"),
    ],
)
def test_failed_download_error_includes_path_reason_and_url(
    write_file, get_read_error, content, message
):
    path = write_file("unaligned_50.pkl", content)
    for raw in path, path.parent:
        assert all(
            fragment in get_read_error(raw) for fragment in (str(path), message, Mosi.source)
        )


def test_missing_file_and_empty_directory_raise(tmp_path, get_read_error):
    assert "a.pkl does not exist. Get simsv2" in get_read_error(tmp_path / "a.pkl", SimsV2)
    assert "has no .pkl, .csd, label.csv or meta.csv of mosi. Get mosi" in get_read_error(tmp_path)


@pytest.mark.parametrize(
    ("corpus_name", "reader", "message"),
    [("mosi", Sims, "outside -1 to 1"), ("sims", Mosi, "Chinese")],
)
def test_file_of_another_corpus_is_rejected(tmp_path, get_read_error, corpus_name, reader, message):
    path = write_mmsa_file(tmp_path / "a.pkl", corpus_name, (8, 1, 1), None)
    assert f"is not {reader.name}" in get_read_error(path, reader)
    assert message in get_read_error(path, reader)


def test_readers_and_metrics_do_not_import_torch():
    code = "import sys, kgmsa.datasets.video, kgmsa.metrics; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("raw", "expected", "other_files"),
    [
        ("SIMSv2", "SIMSv2/Processed/sims_unaligned.pkl", "SIMSv2/meta.csv"),
        ("SIMSv2/Processed", "SIMSv2/Processed/sims.pkl", "SIMSv2/meta.csv"),
        ("data", "data/sims_unaligned.pkl", "data/sims_aligned.pkl data/meta.csv"),
        ("data", "data/meta.csv", "data/SIMS/sims_unaligned.pkl data/sims.pkl"),
    ],
)
def test_v2_pickle_name_may_omit_version(create_files, read_corpus, raw, expected, other_files):
    directory = create_files(f"{expected} {other_files}")
    assert read_corpus(directory / raw, SimsV2)[1].files == [directory / expected]


def test_text_only_fallback_lists_skipped_pickles(create_files, read_corpus):
    assert "skipped mosei.pkl" in read_corpus(create_files("mosei.pkl label.csv"))[1].notes[1]
