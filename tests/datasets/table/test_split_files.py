from pathlib import Path

import pandas as pd
import pytest

from kgmsa.cli.preprocess import _parse_raw_options
from kgmsa.errors import BadRowsError, ConfigError, DataError

TABLES = {
    "train": "id,dialogue,turn,text,label\n1,0,0,a,x\n2,0,1,b,y\n",
    "dev": "Label;Text;ID;Dialogue;Turn\nx;c;1;0;2\ny;d;2;0;3\n",
    "test": "id,dialogue,turn,text\n1,0,0,e\n",
}


@pytest.fixture
def files(tmp_path):
    paths = {split: tmp_path / f"{split}_sent.csv" for split in TABLES}
    for split, path in paths.items():
        path.write_text(TABLES[split])
    (tmp_path / "latest.csv").write_text("not a split")
    return paths


def test_directory_and_mapping_yield_equal_digests(read_table, files, tmp_path):
    records, corpus = read_table(tmp_path)
    assert [(record.id, record.split, record.context) for record in records] == [
        ("train/1", "train", ""),
        ("train/2", "train", "a"),
        ("valid/1", "valid", ""),
        ("valid/2", "valid", "c"),
        ("test/1", "test", ""),
    ]
    assert "test_sent.csv, which has no column label" in "\n".join(corpus.notes)
    mapping = dict(reversed(files.items())) | {"train": pd.read_csv(files["train"])}
    assert read_table(mapping)[1].digest == corpus.digest


def test_unique_ids_are_kept_and_validation_is_generated(read_table):
    rows = [{"id": index, "text": f"t{index}", "label": index % 2} for index in range(30)]
    records, _ = read_table({"train": rows[:20], "test": rows[20:]})
    assert [record.id for record in records] == list(map(str, range(30)))
    assert {record.split for record in records[:20]} == {"train", "valid"}


def test_row_errors_include_file_name(read_table, files):
    files["dev"].write_text(TABLES["dev"] + "z;f;3;1;0\nx;g;1;2;0\n")
    with pytest.raises(BadRowsError, match=r"(?s)dev_sent.csv, line 4: .*'z'.*line 5: the id"):
        read_table(files)
    assert len(read_table(files, skip_bad_rows=True)[0]) == 5


def test_ambiguous_sources_are_rejected(read_table, files, tmp_path):
    for mapping in {}, {"text": ["a"]}, files | {"valid": files["dev"]}:
        with pytest.raises(ConfigError, match="different splits"):
            read_table(mapping)
    with pytest.raises(ConfigError, match="its own table"):
        read_table(files, columns={"split": "turn"})
    (tmp_path / "train2.csv").touch()
    with pytest.raises(DataError, match=r"train2.csv \(train\).*--raw train=FILE"):
        read_table(tmp_path)


def test_raw_options_parse_to_path_or_split_mapping():
    assert _parse_raw_options(["year=2020.csv"]) == Path("year=2020.csv")
    assert _parse_raw_options(["train=a", "dev=b=c"]) == {"train": Path("a"), "dev": Path("b=c")}
    for values in ["a.csv", "b.csv"], ["train=a", "train=b"]:
        with pytest.raises(ConfigError, match="SPLIT=FILE"):
            _parse_raw_options(values)
