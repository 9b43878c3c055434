import subprocess
import sys
from collections import Counter

import pytest

from kgmsa.errors import DataError
from kgmsa.registry import READERS
from kgmsa.schema import SPLITS


def test_reader_drops_excluded_words_and_returns_raw_text_and_annotator_labels(
    read_corpus, write_corpus, published_files
):
    raw = write_corpus("twitter2019")
    corpus = read_corpus("twitter2019", raw)
    assert [(row.id, row.split, row.label, row.text) for row in corpus.records] == [
        ("11", "train", 1, " what a  lovely queue … "),
        ("12", "train", 0, "it 's a no-joke climb"),
        ("21", "valid", 0, "soup for lunch"),
        ("31", "test", 1, "more rain , hooray"),
    ]
    assert corpus.task.classes == ("not_sarcastic", "sarcastic")
    assert corpus.files == [raw / name for name in published_files["twitter2019"]]
    assert corpus.notes[0].startswith("dropped 2 of 6 tweets")


@pytest.mark.parametrize(
    "reformat",
    [
        lambda content: content.replace(b"\r\n", b"\n"),
        lambda content: content.replace(b"\r\n", b"\r"),
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: b"\n" + content.replace(b"\r\n", b" \r\n\t\r\n  "),
        lambda content: content.rstrip(),
        lambda content: content.replace(b"sarcasm", b"Sarcasm").replace(b"sky", b"SKY"),
        lambda content: content.replace(b"'11'", b"11"),
    ],
)
def test_reformatted_files_yield_equal_records(read_corpus, write_corpus, reformat):
    raw = write_corpus("twitter2019")
    expected = read_corpus("twitter2019", raw)
    for path in expected.files:
        path.write_bytes(reformat(path.read_bytes()))
    assert read_corpus("twitter2019", raw).records == expected.records


def test_unicode_line_separator_does_not_split_tweet(read_corpus, write_corpus):
    raw = write_corpus("twitter2019")
    (raw / "text/train.txt").write_text("['11', 'up\u2028down', 1]\n", "utf-8")
    assert read_corpus("twitter2019", raw).records[0].text == "up\u2028down"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("text/train.txt", b"['15', 'cut sho"),
        ("text/train.txt", b"['15', 'no label']"),
        ("text/train.txt", b"['15', 'odd label', 2]"),
        ("text/train.txt", b"['15', 'odd label', [1]]"),
        ("text/train.txt", b"[8.4e17, 'rounded id', 1]"),
        ("text/train.txt", b"['15', str(1), 1]"),
        ("text/train.txt", b"[" * 500),
        ("text/test2.txt", b"\0\0\0"),
        ("extract/extract_all", b"['15', 3, 4]"),
    ],
)
def test_malformed_line_error_names_file_and_line(read_corpus, write_corpus, name, line):
    raw = write_corpus("twitter2019")
    first_line = (raw / name).read_bytes().splitlines()[0]
    (raw / name).write_bytes(first_line + b"\n\n" + line + b"\n")
    with pytest.raises(DataError) as exc_info:
        read_corpus("twitter2019", raw)
    assert str(exc_info.value).startswith(f"{raw / name}, line 3: ")


def test_empty_split_is_rejected(read_corpus, write_corpus):
    raw = write_corpus("twitter2019")
    (raw / "text/valid2.txt").write_text("\n")
    with pytest.raises(DataError, match=r"valid2\.txt contains no tweets"):
        read_corpus("twitter2019", raw)


def test_raw_must_be_directory(read_corpus, write_corpus):
    with pytest.raises(DataError, match="raw must be the corpus's directory"):
        read_corpus("twitter2019", write_corpus("twitter2019") / "text/train.txt")


def test_readers_do_not_import_torch():
    modules = ", ".join(
        f"kgmsa.datasets.{name}" for name in ("mmsd2", "twitter2019", "mvsa_single")
    )
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("name", "sarcastic_counts"), [("twitter2019", [8642, 959, 959]), ("mmsd2", [9576, 1042, 1037])]
)
def test_real_corpora_have_expected_sizes_and_label_counts(
    read_corpus, server, real_data, name, sarcastic_counts
):
    corpus = read_corpus(name, real_data / name, vision="attributes")
    sizes = Counter(row.split for row in corpus.records)
    positives = Counter(row.split for row in corpus.records if row.label)
    assert tuple(sizes[split] for split in SPLITS) == READERS[name].standard_sizes
    assert [positives[split] for split in SPLITS] == sarcastic_counts
    assert {len(row.attributes) for row in corpus.records} == {5}
    assert not any("published checksum" in note for note in corpus.notes)
    assert not server.requests
