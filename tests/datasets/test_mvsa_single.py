import hashlib
import shutil
from collections import Counter

import pytest

from kgmsa.datasets.mvsa_single import CLASSES, LABEL_FILE, MvsaSingle
from kgmsa.errors import DataError
from kgmsa.schema import SPLITS


def write_labels(raw, pairs):
    rows = [f"{sample_id}\t{pair}" for sample_id, pair in enumerate(pairs, start=1)]
    (raw / LABEL_FILE).write_text("\n".join(["ID\ttext,image", *rows, ""]), newline="\r\n")


def write_corpus(raw, pairs):
    (raw / "data").mkdir(parents=True)
    write_labels(raw, pairs)
    for sample_id in range(1, len(pairs) + 1):
        (raw / f"data/{sample_id}.txt").write_bytes(b"day  %d at sea \r\n" % sample_id)
        (raw / f"data/{sample_id}.jpg").write_bytes(b"pixels %d" % sample_id)
    return raw


@pytest.fixture
def raw(tmp_path):
    return write_corpus(tmp_path / "MVSA_Single", ["neutral,positive"] * 20)


def read_records(raw, **options):
    return list(MvsaSingle(MvsaSingle.Options(**options)).read(raw).records)


def read_splits(raw, **options):
    return {row.id: row.split for row in read_records(raw, **options)}


def test_opposite_labels_are_dropped_and_non_neutral_label_is_preferred(tmp_path):
    write_corpus(tmp_path, [f"{text},{image}" for text in CLASSES for image in CLASSES])
    corpus = MvsaSingle().read(tmp_path)
    rows = list(corpus.records)
    labels = {row.id: row.label for row in rows}
    assert labels == {"1": 0, "2": 0, "4": 0, "5": 1, "6": 2, "8": 2, "9": 2}
    assert (rows[0].text, rows[0].image) == ("day  1 at sea ", tmp_path / "data/1.jpg")
    assert corpus.notes[0].startswith("dropped 2 of 9 samples")
    expected_paths = [
        tmp_path / f"data/{sample_id}.{suffix}" for suffix in ("txt", "jpg") for sample_id in labels
    ]
    assert corpus.files == [tmp_path / LABEL_FILE, *expected_paths]


def test_split_depends_on_seed_and_not_on_labels(raw):
    original_splits = read_splits(raw)
    assert Counter(original_splits.values()) == {"train": 16, "valid": 2, "test": 2}
    write_labels(raw, ["negative,neutral", "neutral,neutral"] * 10)
    assert read_splits(raw) == original_splits
    assert read_splits(raw, split_seed=1) != original_splits


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("2.txt", b"DAY 1\tAT SEA"),
        ("2.txt", b"RT @some_one: day 1 at sea http://t.co/x1"),
        ("2.txt", b"@you day 1 at #sea &amp; http:/"),
        ("2.jpg", b"pixels 1"),
    ],
)
def test_duplicates_share_a_split(raw, name, content):
    (raw / "data" / name).write_bytes(content)
    for seed in range(12):
        splits_by_id = read_splits(raw, split_seed=seed)
        assert splits_by_id["1"] == splits_by_id["2"]
    assert [record.group for record in read_records(raw)[:3]] == ["1", "1", ""]


def test_texts_without_letters_are_duplicates_only_if_equal(raw):
    for sample_id, text in enumerate(["???", "RT @me: ? ??", ":-)"], start=1):
        (raw / f"data/{sample_id}.txt").write_text(text)
    corpus = MvsaSingle().read(raw)
    list(corpus.records)
    assert "; 2 samples share" in corpus.notes[-1]


@pytest.mark.parametrize("encoding", ["gb18030", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["it’s cold…", "the N°1 café", "海は広い！…… http:/…", "ok 🙂", ""]
)
def test_texts_are_decoded(tmp_path, encoding, text):
    write_corpus(tmp_path, ["neutral,neutral"])
    (tmp_path / "data/1.txt").write_bytes(f"{text}\r\n".encode(encoding))
    assert read_records(tmp_path)[0].text == text


def test_decoding_error_names_file(raw):
    (raw / "data/3.txt").write_bytes(b"caf\xe9 \xff ")
    with pytest.raises(DataError, match=r"3\.txt is not text"):
        read_records(raw)


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.upper(),
        lambda text: text.replace("\n", " \n\t\n"),
        lambda text: text.replace("\t", ";").replace(",", ", "),
        lambda text: text.replace("neutral,positive", '"neutral,positive"'),
        lambda text: text.partition("\n")[2],
    ],
)
def test_reformatted_label_file_yields_equal_records(raw, reformat):
    expected = read_records(raw)
    (raw / LABEL_FILE).write_text(reformat((raw / LABEL_FILE).read_text()), "utf-8")
    assert read_records(raw) == expected


def test_raw_accepts_parent_directory_or_label_file(raw):
    assert read_records(raw.parent) == read_records(raw / LABEL_FILE) == read_records(raw)


@pytest.mark.parametrize("pair", ["neutral", "neutral,happy", "neutral,neutral\tneutral,neutral"])
def test_malformed_label_error_names_line(raw, pair):
    write_labels(raw, ["neutral,neutral", pair])
    with pytest.raises(DataError, match=rf"{LABEL_FILE}, line 3: expected an id and two labels"):
        read_records(raw)


def test_missing_image_is_reported_by_id(raw):
    (raw / "data/7.jpg").unlink()
    corpus = MvsaSingle().read(raw)
    assert [row.id for row in corpus.records if row.image is None] == ["7"]
    assert "vision: images, for 19 of 20 samples" in corpus.notes
    assert "samples kept without their missing image: 7" in corpus.notes


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("*.jpg", r"no data/<id>\.jpg for any"), ("7.txt", r"1 of 20 samples \(7\)")],
)
def test_missing_files_raise_data_error(raw, pattern, message):
    for path in raw.glob(f"data/{pattern}"):
        path.unlink()
    with pytest.raises(DataError, match=message):
        read_records(raw)


def test_missing_corpus_error_includes_download_url(raw):
    shutil.rmtree(raw)
    with pytest.raises(DataError, match=rf"{LABEL_FILE}; download MVSA-Single from https://"):
        read_records(raw)


def test_real_corpus_has_expected_sizes_and_split(real_data):
    rows = read_records(real_data / "mvsa_single")
    sizes = Counter(row.split for row in rows)
    assert tuple(sizes[split] for split in SPLITS) == MvsaSingle.standard_sizes
    assert Counter(row.label for row in rows) == {0: 1358, 1: 470, 2: 2683}
    # Published scores hold for this split only.
    digest = hashlib.sha256(" ".join(row.split for row in rows).encode()).hexdigest()
    assert digest.startswith("5a4f6f76679ca82d")
