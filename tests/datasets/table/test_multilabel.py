from itertools import compress

import numpy as np
import pandas as pd
import pytest

from kgmsa.datasets.table.reader import Table, TableOptions
from kgmsa.errors import DataError

SPLITS = ["train", "train", "train", "valid", "test"]
EXPECTED = [{"joy", "fear"}, {"anger"}, set(), {"fear"}, {"anger", "joy"}]
CLASSES = "anger", "fear", "joy"
INDICATORS = [[int(name in names) for name in CLASSES] for names in EXPECTED]


def make_table(**columns):
    return pd.DataFrame(
        {"text": [f"text {index}" for index in range(5)], "split": SPLITS} | columns
    )


def make_indicator_table(negative=0, positive=1):
    cells = np.array([negative, positive], object)[np.transpose(INDICATORS)]
    return make_table(**dict(zip(map(str.title, CLASSES), cells, strict=True)), note=[*"abcde"])


def read_labels(source, **options):
    """Return each row's class names in lower case, or ``None`` if it is unlabeled."""
    corpus = Table(TableOptions(task="multilabel", **options)).read(source)
    classes = [name.lower() for name in corpus.task.classes]
    assert corpus.task.multilabel
    return [
        {*compress(classes, record.label)} if isinstance(record.label, tuple) else None
        for record in corpus.records
    ]


@pytest.mark.parametrize(
    "format_cell",
    [
        ",".join,
        " ; ".join,
        "，".join,
        lambda names: "|".join([*names, *map(str.upper, names)]),
        list,
        str,
        lambda names: str(np.array(names)),
        lambda names: str(names).replace("'", '"'),
        lambda names: str(names).replace("'", ""),
        lambda names: {name: name in names for name in CLASSES},
    ],
)
def test_list_notations_are_equivalent(format_cell):
    table = make_table(label=[format_cell(sorted(names)) for names in EXPECTED])
    assert read_labels(table) == EXPECTED


@pytest.mark.parametrize("classes", [(), ("Joy", "anger", "fear")])
@pytest.mark.parametrize("flags", [(0, 1), (0.0, 1.0), (False, True), ("No", "YES"), ("", "x")])
def test_indicator_notations_are_equivalent(flags, classes):
    assert read_labels(make_indicator_table(*flags), classes=classes) == EXPECTED


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
@pytest.mark.parametrize(
    "table", [make_indicator_table(), make_table(label=[*map(list, EXPECTED)])]
)
def test_file_formats_are_equivalent(table, suffix, tmp_path):
    path = tmp_path / f"table.{suffix}"
    writers = {"csv": table.to_csv, "parquet": table.to_parquet, "xlsx": table.to_excel}
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        writers[suffix](path, index=False)
    assert read_labels(path) == EXPECTED


@pytest.mark.parametrize("format_cell", [list, str, np.array, lambda row: str(np.array(row))])
def test_indicator_vectors_differ_from_index_lists(format_cell):
    vectors = make_table(label=[*map(format_cell, INDICATORS)])
    assert read_labels(vectors, classes=CLASSES) == EXPECTED
    indices = [np.flatnonzero(row).tolist() for row in INDICATORS]
    expected = [{*map(str, row)} for row in indices]
    assert read_labels(vectors) == expected
    assert read_labels(make_table(label=[*map(format_cell, indices)])) == expected


def test_empty_label_is_missing_only_if_test_split_is_unlabeled_or_table_has_explicit_negatives():
    assert read_labels(make_table(label=["a,b", "a", "", "", ""]))[2:] == [set(), set(), None]
    with pytest.raises(DataError, match="row 3: the label is empty"):
        read_labels(make_table(label=[["a", "b"], [], None, ["a"], ["b"]]))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [1, 0, 2, 1, 0], "b": [0, 1, 1, 0, 0]}, {}, "row 3: the label a must be 0 or 1"),
        ({"a": [1, 0, None, 1, 0], "b": [0, 1, 1, 0, 0]}, {}, "row 3: the label a must be 0 or 1"),
        ({"a": [1] * 5, "b": [0] * 5}, {"classes": "a,c"}, "no 0/1 column for each of a, c"),
        ({"emotions": [*"abcde"]}, {}, "--column label=NAME"),
        ({"label": ["a,b", "a", "b", "a", "a,c"]}, {}, "row 5: the label 'c' is not one of"),
        ({"label": ["a b", "a", "b", "a", "b"]}, {}, "'a b' may be one class or several"),
        ({"label": ["a", "a", "", "a", "a"]}, {}, "1 class"),
        ({"label": [[]] * 5}, {}, "0 class"),
        ({"label": [["a|b", "c"]] * 5}, {}, "without '\\|'"),
        ({"label": [[0, 0, 1]] * 4 + [[0, 1]]}, {}, "row 5: the label has 2 indicators for 3"),
    ],
)
def test_invalid_labels_are_rejected(columns, options, message):
    with pytest.raises(DataError, match=message):
        read_labels(make_table(**columns), **options)


@pytest.mark.parametrize("seed", range(3))
def test_generated_splits_contain_rare_classes(seed):
    indicators = np.random.default_rng(seed).random((300, 3)) < [0.6, 0.3, 0]
    indicators[:10, 2] = True
    table = pd.DataFrame(indicators, columns=CLASSES).assign(text=[f"text {i}" for i in range(300)])
    records = Table(TableOptions(task="multilabel", split_seed=seed)).read(table).records
    counts = pd.DataFrame(indicators).groupby([record.split for record in records]).sum()
    assert counts[2].to_dict() == {"train": 8, "valid": 1, "test": 1}


def test_split_tables_share_the_training_tables_class_columns():
    tables = dict(list(make_indicator_table().groupby("split")))
    assert read_labels(tables) == EXPECTED
    assert read_labels(tables | {"test": tables["test"][["text"]]})[-1] is None
    with pytest.raises(DataError, match="no 0/1 column for each of anger, fear, joy"):
        read_labels(tables | {"test": tables["test"].drop(columns="Fear")})


def make_split_tables(**labels_by_split):
    return {
        split: [{"text": f"{split} {index}", "label": label} for index, label in enumerate(labels)]
        for split, labels in labels_by_split.items()
    }


def test_two_class_indicators_without_repeats_in_later_table():
    tables = make_split_tables(train=[[1, 1], [0, 0]], valid=[[1, 0], [0, 1]])
    assert read_labels(tables)[2:] == [{"0"}, {"1"}]


def test_class_indices_in_later_table_are_not_indicators():
    tables = make_split_tables(train=["0,1", "2"], valid=["0,1", "0,1", "2"])
    assert read_labels(tables, classes=("0", "1", "2"))[2:] == [{"0", "1"}, {"0", "1"}, {"2"}]


@pytest.mark.parametrize(
    ("no_class", "test_label", "expected"), [("[]", "joy", None), ("", "[joy]", set())]
)
def test_training_table_decides_meaning_of_empty_cell(no_class, test_label, expected):
    tables = make_split_tables(train=["joy, fear", no_class], valid=["joy"], test=[test_label, ""])
    assert read_labels(tables)[-2:] == [{"joy"}, expected]
