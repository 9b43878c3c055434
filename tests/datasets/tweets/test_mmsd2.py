import json

import pytest

from kgmsa.errors import DataError

TRAIN_FILE = "text_json_final/train.json"
ATTRIBUTE_FILE = "extract/extract_all"


def test_all_files_are_downloaded_and_large_ids_keep_precision(
    read_corpus, server, published_files, tmp_path
):
    raw = tmp_path / "mmsd2"
    corpus = read_corpus("mmsd2", raw)
    assert [(row.id, row.split, row.label, row.text) for row in corpus.records] == [
        ("11", "train", 1, "a queue"),
        ("9007199254740993", "train", 0, "a joke"),
        ("21", "valid", 0, "soup for lunch"),
        ("31", "test", 1, "more rain"),
    ]
    assert corpus.records[1].attributes == ("sky", "thing9007199254740993")
    assert server.requests == [*published_files["mmsd2"], ATTRIBUTE_FILE]
    assert corpus.files == [raw / name for name in server.requests]


@pytest.mark.parametrize(
    ("directory", "sibling"),
    [("mmsd2", "twitter2019"), ("datasets/mmsd2/raw", "datasets/twitter2019/raw")],
)
def test_attribute_file_is_found_in_sibling_twitter2019(
    read_corpus, write_corpus, server, directory, sibling
):
    expected = write_corpus("twitter2019", sibling) / ATTRIBUTE_FILE
    assert read_corpus("mmsd2", write_corpus("mmsd2", directory)).files[-1] == expected
    assert not server.requests


def test_local_attribute_file_takes_precedence(read_corpus, write_corpus):
    write_corpus("twitter2019")
    raw = write_corpus("mmsd2")
    (raw / "extract_all").write_text("['11', 'mine']\n")
    assert read_corpus("mmsd2", raw).records[0].attributes == ("mine",)


def test_repository_clone_layout_is_read(read_corpus, write_corpus, server):
    data_directory = write_corpus("mmsd2", "clone/data")
    assert (
        read_corpus("mmsd2", data_directory.parent, vision="none").files[0]
        == data_directory / TRAIN_FILE
    )
    assert not server.requests


def test_reformatted_file_yields_equal_records(read_corpus, write_corpus):
    raw = write_corpus("mmsd2")
    expected = read_corpus("mmsd2", raw).records
    entries = json.loads((raw / TRAIN_FILE).read_text())
    entries = [entry | {"image_id": str(entry["image_id"]), "note": ""} for entry in entries]
    (raw / TRAIN_FILE).write_text(json.dumps(entries, indent=2), "utf-8-sig", newline="\r\n")
    assert read_corpus("mmsd2", raw).records == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"image_id": 11, "te', "not valid JSON .*line 2"),
        ('{"11": "a queue"}', "top level: expected a list"),
        ('[{"image_id": 11, "text": "a queue"}]', "entry 1: expected"),
        ('[{"image_id": 8.4e17, "text": "a queue", "label": 1}]', "entry 1: expected"),
        ('[{"image_id": 11, "text": null, "label": 1}]', "entry 1: expected"),
        ("[]", "contains no tweets"),
    ],
)
def test_malformed_json_error_names_file(read_corpus, write_corpus, content, message):
    raw = write_corpus("mmsd2")
    (raw / TRAIN_FILE).write_text(content)
    with pytest.raises(DataError, match=rf"train\.json.*{message}"):
        read_corpus("mmsd2", raw)
