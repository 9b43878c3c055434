import random

import pandas as pd
import pytest

import kgmsa
from kgmsa.datasets.table import Table, reader
from kgmsa.datasets.table.columns import BASE_COLUMNS
from kgmsa.datasets.table.reader import TableOptions
from kgmsa.errors import BadRowsError, ConfigError, DataError
from kgmsa.runs.prediction_inputs import PredictionInputs
from kgmsa.schema import SPLITS, Record


def generate_reviews(**columns):
    """Return 40 rows; ``columns`` maps a name to a function of the row index."""
    columns = {"text": "the lid of box {}".format, "label": lambda index: index % 2} | columns
    return pd.DataFrame(
        {name: list(map(get_cell, range(40))) for name, get_cell in columns.items()}
    )


def generate_dialogues(dialogue_count=20, turn_count=4):
    return [
        {
            "text": f"d{dialogue} t{turn}",
            "label": turn % 2,
            "dialogue": dialogue,
            "turn": turn,
            "speaker": "ab"[turn % 2],
        }
        for dialogue in range(dialogue_count)
        for turn in range(turn_count)
    ]


def test_string_columns_fill_records(read_table):
    table = generate_reviews(
        context=lambda index: ["hi", "e\u0301"] if index else [],
        target=lambda _: "Lid",
        fold=lambda index: index % 3,
        group="G{}".format,
    )
    records, corpus = read_table(table)
    assert [(r.context, r.target, r.fold, r.group) for r in records[:2]] == [
        ("", "Lid", "0", "g0"),
        ("hi\né", "Lid", "1", "g1"),
    ]
    assert "the column 'context' is a model input" in "\n".join(corpus.notes)


@pytest.mark.parametrize("values", [("0", "1"), ("bad", "good"), ("b", "x"), ("0.2", "0.9")])
def test_target_column_that_may_be_a_label_is_read_only_if_mapped(read_table, values):
    table = generate_reviews(target=lambda index: values[index % 2])
    records, corpus = read_table(table)
    assert not any(record.target for record in records)
    assert "--column target=target" in "\n".join(corpus.notes)
    assert corpus.digest == read_table(table.drop(columns="target"))[1].digest
    assert read_table(table, columns={"target": "target"})[0][1].target == values[1]


@pytest.mark.parametrize("label_column", ["target", 3])
def test_label_column_named_target_is_not_an_input(read_table, label_column):
    table = generate_reviews(target=lambda index: ("lid", "box")[index % 2])
    records, corpus = read_table(table, columns={"label": label_column})
    assert corpus.task.classes == ("box", "lid")
    assert not any(record.target for record in records)


def test_records_keep_their_fields(read_table):
    fields = {"target": "price", "group": "g", "fold": "1", "unimodal_labels": {"audio": 1}}
    inputs = [
        Record(f"{split}{label}", "hm", split, label, context=["a", "b"], **fields)
        for split in SPLITS
        for label in (0, 1)
    ]
    for record in read_table(inputs)[0]:
        assert {name: getattr(record, name) for name in fields} == fields
        assert record.context == "a\nb"


def test_text_with_several_targets_stays_in_one_split(read_table):
    table = generate_reviews(
        text=lambda index: f"good lid, bad box {index // 2}",
        target=lambda index: ("box", "lid")[index % 2],
    )
    records, _ = read_table(table)
    assert len({(record.text, record.target) for record in records}) == 40
    assert len({(record.text, record.split) for record in records}) == 20


def test_store_created_without_context_and_fold_columns_is_reused(
    tmp_path, encoder, toy_knowledge, monkeypatch, capsys
):
    options = {"encoder": encoder, "set": toy_knowledge}
    table = generate_reviews(context="hi {}".format, fold=lambda index: index % 2)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "COLUMNS", BASE_COLUMNS)
        kgmsa.preprocess("table", table, tmp_path / "store", **options)
    kgmsa.preprocess("table", table, tmp_path / "store", **options)
    assert "created without the column(s) context, fold" in capsys.readouterr().err
    with pytest.raises(DataError, match="input files differ"):
        kgmsa.preprocess("table", table[1:], tmp_path / "store", **options)


def test_changed_context_changes_the_digest(read_table):
    first, second = (read_table(generate_dialogues(), context_turns=count)[1] for count in (1, 2))
    assert not second.matches_digest(first.digest)


@pytest.mark.parametrize("seed", range(4))
def test_context_is_the_previous_turns_in_numeric_order(read_table, seed):
    rows = generate_dialogues(turn_count=12)
    random.Random(seed).shuffle(rows)
    records, _ = read_table(rows, context_turns=seed, split_seed=seed)
    for row, record in zip(rows, records, strict=True):
        turns = range(max(row["turn"] - seed, 0), row["turn"])
        assert record.context == "\n".join(f"d{row['dialogue']} t{turn}" for turn in turns)
        assert record.group == str(row["dialogue"])
    assert len({(record.group, record.split) for record in records}) == 20
    assert {record.split for record in records} == {*SPLITS}


def test_context_excludes_other_splits_and_includes_unlabelled_turns(read_table):
    records, corpus = read_table(
        "dialogue,turn,text,label,split\n"
        "1,0,a,,train\n1,1,b,x,train\n1,2,c,y,train\n1,3,d,x,dev\n1,4,e,y,valid\n"
        "1,0,f,,test\n1,1,g,x,test\n2,0,h,,\n2,1,i,y,train\n3,0,j,,test\n,,k,x,train\n4,0,l,,dev"
    )
    contexts = {record.text: record.context for record in records}
    expected = {"b": "a", "c": "a\nb", "e": "d", "g": "f", "i": "h"} | dict.fromkeys("djk", "")
    assert contexts == expected
    assert "1 dialogue(s) have no label and are not used: 'valid/4'" in corpus.notes


def test_overlapping_groups_and_dialogues_are_assigned_to_one_split(read_table):
    rows = [row | {"group": f"g{row['dialogue'] // 2}"} for row in generate_dialogues()]
    rows[0]["group"] = "g1"
    records, _ = read_table(rows)
    assert {record.group for record in records[:16]} == {"g0"}
    assert len({(record.group, record.split) for record in records}) == 9


def test_invalid_turns_and_settings_are_reported(read_table):
    rows = generate_dialogues()
    rows[1]["turn"], rows[3]["turn"] = "first", 2
    with pytest.raises(BadRowsError, match=r"(?s)row 2: .*'first'.*row 4: .*conflicting texts"):
        read_table(rows)
    with pytest.raises(ConfigError, match="context_turns does not apply"):
        read_table(generate_reviews(), context_turns=2)
    with pytest.raises(ConfigError, match="requires a dialogue column"):
        read_table(generate_reviews(step=int), columns={"turn": "step"})


def test_dialogue_column_without_turns_is_read_only_if_mapped(read_table):
    table = generate_reviews(dialogue=lambda index: index // 2)
    assert not any(record.context for record in read_table(table)[0])
    records, _ = read_table(table, columns={"dialogue": "dialogue"})
    assert records[1].context == records[0].text


def test_prediction_builds_context_from_the_run_settings(tmp_path, encoder, toy_knowledge):
    table = pd.DataFrame(generate_dialogues()).rename(columns={"dialogue": "chat"})
    options = {"columns": {"dialogue": "chat"}, "set": toy_knowledge | {"reader.context_turns": 2}}
    store = kgmsa.preprocess("table", table, tmp_path / "store", encoder=encoder, **options)
    run = kgmsa.train(store.path, model="text", epochs=1, out=tmp_path / "run")
    extractor = kgmsa.Predictor(run.path).media
    inputs = PredictionInputs(table[::-1].assign(target="unused"), extractor)
    (dataset,) = inputs.iter_chunks(None)
    assert dataset.samples.get_strings("context")[0] == "d19 t1\nd19 t2"
    assert "target" not in dataset.samples.string_columns


def test_unimodal_labels_are_read_and_validated(read_table):
    table = generate_reviews(
        label=lambda index: ("no", "yes")[index % 2],
        audio_label=lambda index: ("Yes", "")[index % 2],
        text_label=lambda _: "a description",
    )
    records, corpus = read_table(table)
    assert [record.unimodal_labels for record in records[:2]] == [{"audio": 1}, {}]
    assert "'text_label' is not read" in "\n".join(corpus.notes)
    table.loc[2, "audio_label"] = "maybe"
    with pytest.raises(BadRowsError, match="row 3: in the column 'audio_label', the label 'maybe'"):
        read_table(table)


def test_real_unimodal_labels(real_data):
    columns = {"text_label": "label_T", "vision_label": "label_V", "split": "mode"}
    corpus = Table(TableOptions(columns=columns)).read(real_data / "sims" / "label.csv")
    expected = pd.read_csv(real_data / "sims" / "label.csv")["label_V"].tolist()
    assert [r.unimodal_labels["vision"] for r in corpus.records] == pytest.approx(expected)
