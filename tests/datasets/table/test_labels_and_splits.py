from collections import Counter

import numpy as np
import pandas as pd
import pytest

from kgmsa.datasets.table import Table
from kgmsa.datasets.table.reader import TableOptions
from kgmsa.errors import BadRowsError, ConfigError, DataError
from tests.media import write_image


def make_table(labels, **columns):
    return pd.DataFrame(
        {"text": [f"text {index}" for index in range(len(labels))], "label": labels} | columns
    )


@pytest.mark.parametrize(
    "labels, options, classes",
    [
        (["pos", "neg", "Pos. ", "pos", "ｎｅｇ", "neg"], {}, ("neg", "pos")),
        (["NA", "null"], {}, ("NA", "null")),
        ([True, False], {}, ("False", "True")),
        (["10", "2.0", "-1", "2"], {}, ("-1", "2", "10")),
        (["1_1", "1_2", "2_1"], {}, ("1_1", "1_2", "2_1")),
        (["01", "02", "001"], {}, ("001", "01", "02")),
        ([f"{index:02}" for index in range(12)], {}, tuple(f"{index:02}" for index in range(12))),
        (["1e1", "2E1"], {}, ("1e1", "2E1")),
        (["9007199254740992", "9007199254740993"], {}, ("9007199254740992", "9007199254740993")),
        (["0.000000e+00", "1.000000e+00"], {}, ("0", "1")),
        (["1.1", "1.10", "1,2"], {"task": "classification"}, ("1.1", "1.10", "1,2")),
        (["01", "02"], {"classes": "1,2"}, ("1", "2")),
        ([0.5, 1], {}, ()),
        (list(range(11)), {}, ()),
        ([1, 2, 3], {"task": "regression"}, ()),
        ([0.5, "other"], {"task": "classification"}, ("0.5", "other")),
        (["ironic", "plain"], {"classes": "plain,ironic"}, ("plain", "ironic")),
    ],
)
def test_task_is_inferred_and_reported(read_table, labels, options, classes):
    _, corpus = read_table(make_table(labels * 10), **options)
    assert corpus.task.classes == classes
    assert ("the classes" if classes else "scores from") in corpus.notes[-1]


def test_labels_map_to_indices_of_explicit_classes(read_table):
    records, _ = read_table(make_table(["Yes", "no"] * 5), classes=["yes", "NO"])
    assert [record.label for record in records] == [0, 1] * 5


@pytest.mark.parametrize("labels", [["0.5", "1"], ["0", "1"], ["good", "bad"]])
def test_label_of_minority_type_is_rejected(read_table, labels):
    with pytest.raises(BadRowsError, match=r"(?s)^1 row.*row 21: the label"):
        read_table(make_table([*labels * 10, "7" if "good" in labels else "#DIV/0!"]))


@pytest.mark.parametrize("test_labels", [["0", "1"], ["0.5", "7"], ["", "new"]])
def test_test_labels_do_not_affect_task_or_other_rows(read_table, test_labels):
    splits = ["train"] * 20 + ["test"] * 2
    expected, _ = read_table(make_table(["0", "1"] * 11, split=splits))
    records, corpus = read_table(
        make_table(["0", "1"] * 10 + test_labels, split=splits), skip_bad_rows=True
    )
    assert corpus.task.classes == ("0", "1") and records[:20] == expected[:20]
    assert Counter(record.split for record in expected) == {"train": 18, "valid": 2, "test": 2}


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_determine_task_stay_in_train_split(read_table, seed):
    for labels, outlier in ([1, 2] * 10, 2.5), ([*range(10)] * 3, 99):
        assert read_table(make_table([*labels, outlier]), split_seed=seed)[0][-1].split == "train"


def test_generated_split_is_stratified_and_seeded(read_table):
    frame = make_table(["a"] * 160 + ["b"] * 30 + ["c"] * 10)
    records, _ = read_table(frame)
    counts = Counter((record.split, record.label) for record in records)
    assert [counts[split, index] for split in ("valid", "test") for index in range(3)] == [
        16,
        3,
        1,
    ] * 2
    assert read_table(frame)[0] == records != read_table(frame, split_seed=1)[0]


def test_regression_split_is_stratified(read_table):
    records, _ = read_table(make_table([index + 0.5 for index in range(200)]))
    assert Counter(
        record.label // 40 for record in records if record.split == "test"
    ) == dict.fromkeys(range(5), 4)


@pytest.mark.parametrize("shared_column", ["speaker", "author", "text", "image"])
def test_rows_with_shared_key_stay_in_one_split(read_table, tmp_path, shared_column):
    values = [
        f"RT @u{index}: Same {index // 4}!" if shared_column == "text" else f"g{index // 4}"
        for index in range(80)
    ]
    if shared_column == "image":
        values = [write_image(tmp_path / f"{index}.png", seed=index // 4) for index in range(80)]
    columns = {"group": "author"} if shared_column == "author" else {}
    records, _ = read_table(make_table([0, 1] * 40, **{shared_column: values}), columns=columns)
    assert all(
        len({record.split for record in records[index : index + 4]}) == 1
        for index in range(0, 80, 4)
    )
    assert Counter(record.split for record in records) == {"train": 64, "valid": 8, "test": 8}


def test_few_large_groups_leave_no_split_empty(read_table):
    records, _ = read_table(make_table([0, 1] * 15, speaker=[index // 10 for index in range(30)]))
    assert Counter(record.split for record in records) == {"train": 10, "valid": 10, "test": 10}
    with pytest.raises(DataError, match=r"class '0' .15 row.s. in 1 group.*--column group="):
        read_table(make_table([0, 1] * 15, speaker="me"))


def test_empty_texts_are_retained_reported_and_not_grouped(read_table):
    records, corpus = read_table(make_table([0, 1] * 10, text=""))
    assert len({record.split for record in records}) == 3
    assert "20 row(s) of the table have neither text nor media" in corpus.notes[0]


def test_explicit_split_is_preserved_and_overlap_is_reported(read_table):
    records, corpus = read_table(
        make_table([0, 1, 0], split=["Train", "train", "dev"], text=["a", "b", "A"])
    )
    assert [record.split for record in records] == ["train", "train", "valid"]
    assert corpus.notes[0] == "splits overlap by text: 1 valid row(s) with train"


def test_chinese_text_sets_language_and_default_encoder(read_table):
    frame = make_table([0, 1] * 5, text=[f"很好看 {index}" for index in range(10)])
    corpus = read_table(frame)[1]
    assert corpus.language == "zh" and "chinese" in corpus.defaults["encoder"]
    assert read_table(frame, language="en")[1].language == "en"


def test_fewer_than_two_classes_are_rejected(read_table):
    with pytest.raises(DataError, match="have 1 class"):
        read_table(make_table(["good"] * 10))
    with pytest.raises(ConfigError, match="two or more different names"):
        read_table(make_table([0, 1] * 5), classes="a,A")


def get_splits_by_key(records, keys):
    return pd.Series([record.split for record in records]).groupby(list(keys)).agg(set)


@pytest.mark.parametrize("seed", range(4))
def test_every_split_has_every_class_with_one_label_per_speaker(read_table, seed):
    speakers = [index % 10 for index in range(400)]
    records, corpus = read_table(
        make_table(["neg", "pos"] * 200, speaker=speakers), split_seed=seed
    )
    assert len({(record.split, record.label) for record in records}) == 6
    assert get_splits_by_key(records, speakers).map(len).max() == 1
    assert "240 train (60.0%) / 80 valid (20.0%) / 80 test (20.0%)" in corpus.notes[0]
    assert "10 groups by the column 'speaker'" in corpus.notes[0]


def test_rare_class_is_in_every_split_or_raises(read_table):
    records, _ = read_table(make_table(["spam"] * 4 + ["ok"] * 296))
    assert Counter(record.split for record in records[:4]) == {"train": 2, "valid": 1, "test": 1}
    with pytest.raises(DataError, match=r"the class 'spam' \(2 row\(s\) in 2 group\(s\)\)\."):
        read_table(make_table(["spam"] * 2 + ["ok"] * 298))
    with pytest.raises(DataError, match=r"the class 'spam' \(0 row"):
        read_table(make_table(["ok"] * 20), classes="ok,spam")


def test_no_split_is_constant_with_one_regression_target_per_speaker(read_table):
    speakers = [index % 10 for index in range(200)]
    records, _ = read_table(make_table([index + 0.5 for index in speakers], speaker=speakers))
    assert (
        min(
            Counter(
                split for split, _ in {(record.split, record.label) for record in records}
            ).values()
        )
        == 2
    )
    with pytest.raises(DataError, match="fewer than 2 distinct label values"):
        read_table(make_table([0.5, 1.5, 2.5, 3.5]))


@pytest.mark.parametrize("shared_text", ["Okay.", "This message was removed by the moderators."])
def test_text_shared_by_all_speakers_does_not_merge_groups(read_table, shared_text):
    speakers = [index // 10 for index in range(100)]
    texts = [f"text {index}" if index % 10 else shared_text for index in range(100)]
    records, corpus = read_table(make_table([0, 1] * 50, text=texts, speaker=speakers))
    assert Counter(record.split for record in records) == {"train": 80, "valid": 10, "test": 10}
    assert get_splits_by_key(records, speakers).map(len).max() == 1
    assert corpus.notes[1].startswith("splits overlap by text: 1 valid row(s) with train, 1 test")


@pytest.mark.parametrize("seed", range(20))
def test_groups_and_long_duplicates_stay_in_one_split(read_table, seed):
    rng = np.random.default_rng(seed)
    speakers = rng.integers(rng.integers(60, 200), size=600)
    sources = np.arange(600)
    sources[rng.choice(600, 15)] = rng.choice(600, 15)
    is_short = rng.random(600) < seed % 2 * 0.3
    templates = rng.choice(["{}", "RT @a: {}!", " {} http://t.co/x"], 600)
    texts = [
        template.format("Okay" if short else f"a long sentence that has the unique number {source}")
        for template, source, short in zip(templates, sources, is_short, strict=True)
    ]
    labels = rng.choice(3, 600, p=rng.dirichlet([1] * 3) * 0.9 + 0.1 / 3)
    frame = make_table(labels, text=texts, speaker=speakers, id=range(600))
    records, _ = read_table(frame, split_seed=seed)
    assert len({(record.split, record.label) for record in records}) == 9
    assert get_splits_by_key(records, speakers).map(len).max() == 1
    assert (
        get_splits_by_key(records, np.where(is_short, -1 - np.arange(600), sources)).map(len).max()
        == 1
    )
    sizes = Counter(record.split for record in records)
    assert [sizes["valid"], sizes["test"]] == pytest.approx([60, 60], abs=15)
    assert read_table(frame[::-1], split_seed=seed)[0] == records[::-1]


def test_equal_arrays_stay_in_one_split(read_table):
    frames = [np.full((2, 3), 1.0 + index // 4) for index in range(80)]
    records, _ = read_table(make_table([0, 1] * 40, audio_features=frames))
    assert get_splits_by_key(records, np.arange(80) // 4).map(len).max() == 1


EXPLICIT_SPLITS = ["train"] * 4 + ["valid"] * 2 + ["test"] * 2


def test_overlaps_of_explicit_split_are_counted(read_table, tmp_path):
    images = [write_image(tmp_path / f"{index}.png", seed=index % 5) for index in range(8)]
    frame = make_table([0, 1] * 4, split=EXPLICIT_SPLITS, image=images, speaker=list("aabbccbc"))
    assert read_table(frame)[1].notes[:2] == [
        "splits overlap by file: 1 valid row(s) with train, 2 test row(s) with train",
        "splits overlap by speaker: 1 test row(s) with train, 1 test row(s) with valid",
    ]


@pytest.mark.parametrize("name, columns", [("speaker", {"group": "speaker"}), ("group", {})])
def test_explicit_group_must_not_span_splits(read_table, name, columns):
    frame = make_table([0, 1] * 4, split=EXPLICIT_SPLITS)
    assert len(read_table(frame.assign(**{name: list("aabbccdd")}), columns=columns)[0]) == 8
    with pytest.raises(DataError, match=f"'{name}' occur in more than one split: 'b'"):
        read_table(frame.assign(**{name: list("aabbccBd")}), columns=columns)


def test_digest_of_version_0_4_is_reproduced():
    corpus = Table().read(make_table([0, 1] * 20, speaker=[index % 10 for index in range(40)]))
    expected = "3b2eeac96f57f8fa876c402c92c5b4f54561efab70d97d37d95b092a45a676ab"
    assert corpus.matches_digest(expected)
    assert expected != corpus.digest


def test_table_of_only_invalid_rows_is_rejected(read_table):
    with pytest.raises(BadRowsError, match="has no rows to split"):
        read_table(make_table(["x", "y"]), classes="a,b", skip_bad_rows=True)


def test_lone_surrogates_are_split_like_other_text(read_table):
    rows = [
        {"text": "\ud83d", "label": index % 2, "speaker": f"\ud83d{index // 2}"}
        for index in range(20)
    ]
    assert Counter(record.split for record in read_table(rows)[0]) == {
        "train": 16,
        "valid": 2,
        "test": 2,
    }


@pytest.mark.parametrize("speaker_count, label_step", [(6, 0.5), (7, 0.25), (12, 2)])
def test_few_speakers_with_one_regression_target_each_are_split(speaker_count, label_step):
    speakers = [index % speaker_count for index in range(5 * speaker_count)]
    rows = [
        {"text": f"review {index}", "label": speaker * label_step, "speaker": speaker}
        for index, speaker in enumerate(speakers)
    ]
    corpus = Table(TableOptions()).read(rows)
    pairs = {(record.split, record.label) for record in corpus.records}
    assert corpus.task.is_regression
    assert len(pairs) == speaker_count
    for split in "train", "valid", "test":
        assert sum(name == split for name, _ in pairs) >= 2


def test_note_has_no_training_counts_for_a_table_of_test_rows():
    rows = [{"text": "good", "label": "pos", "split": "test"}]
    corpus = Table(TableOptions(classes=("neg", "pos"))).read(rows)
    assert "the classes neg, pos, of which" in str(corpus.notes)
