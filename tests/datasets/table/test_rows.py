"""Quoting, empty rows, column positions and error lists. All tables are generated."""

import csv
import random

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from kgmsa.datasets.table import TableRows
from kgmsa.errors import BadRowsError, ConfigError, DataError

TEXTS = [f"review number {index}" for index in range(30)]
LABELS = ["pos", "neg"] * 15
FRAME = pd.DataFrame({"label": LABELS, "other": range(30), "text": TEXTS})


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, name="t.csv", columns=None, run_columns=None, label=False, **options):
        if callable(content):
            content(tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode())
        names = ["id", "text", *["label"] * label]
        return TableRows(tmp_path / name, names, columns or {}, run_columns or {}, False, **options)

    return read_rows


def get_texts(rows):
    rows.row_errors.check()
    return list(rows.table["text"])


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("names", [["label", "text"], ["text", "label"]])
def test_unquoted_files_keep_literal_quotation_marks(read_rows, delimiter, names):
    generator = random.Random(0)
    quoted_texts = ['"fresh" bread, they said', '"never closed', 'a 5" nail', 'it was 5"']
    for _ in range(40):
        texts = TEXTS.copy()
        for index in generator.sample(range(30), generator.randint(1, 6)):
            texts[index] = generator.choice(quoted_texts)
        rows = [names, *FRAME.assign(text=texts)[names].to_numpy()]
        assert get_texts(read_rows("\n".join(map(delimiter.join, rows)), "t.txt")) == texts


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_csv_writer_output_round_trips(read_rows, delimiter, quoting):
    generator = random.Random(0)
    tokens = ["good", " food", ", nice", ",cheap", ";", '"', "\nnext", "1,000", "|"]
    for _ in range(30):
        texts = ["".join(generator.choices(tokens, k=6)).strip() for _ in TEXTS]
        frame = FRAME.assign(text=texts)[generator.sample(["label", "text"], 2)]
        content = frame.to_csv(sep=delimiter, quoting=quoting, index=False)
        assert get_texts(read_rows(content)) == texts


def test_one_malformed_row_does_not_disable_quoting(read_rows):
    content = FRAME.assign(text='a "b"').to_csv(sep="\t", index=False) + 'pos\t1\t"so" good\n'
    rows = read_rows(content, "t.tsv")
    assert rows.row_errors.rows == [32] and set(rows.table["text"]) == {'a "b"'}


@pytest.mark.parametrize("row_count", [5, 30])
@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("names", [["text", "label"], ["label", "text"], [*FRAME]])
@pytest.mark.parametrize("closing_text", ['the view was 5"', 'a 5" nail'])
def test_stray_quotation_marks_report_every_merged_line(
    read_rows, row_count, delimiter, names, closing_text
):
    frame = FRAME[:row_count].astype(str)
    frame.loc[[0, 3], "text"] = '"good film', closing_text
    rows = read_rows("\n".join(map(delimiter.join, [names, *frame[names].to_numpy()])))
    assert rows.row_errors.rows == [2, 3, 4, 5] and rows.table["id"].iloc[0] == "5"
    with pytest.raises(BadRowsError, match=r"line 2: .*one quoted cell spans lines 2-5"):
        rows.row_errors.check()


def test_multiline_cell_in_a_single_column_is_noted(read_rows):
    rows = read_rows('text\n"good film\nawful\nit was 5"\nsuperb\n')
    assert len(get_texts(rows)) == 2 and rows.notes[0].endswith("spans lines: 2-4")


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("names", [["text"], ["other", "text"]])
def test_generated_ids_match_the_data_frame(read_rows, name, names):
    generator = random.Random(0)
    for _ in range(5):
        texts = [*generator.choices(["good", "", "bad"], k=8), "last"]
        frame = pd.DataFrame(dict.fromkeys(names, texts))
        write = frame.to_csv if name == "t.csv" else frame.to_excel
        rows = read_rows(lambda path, write=write: write(path, index=False), name)
        assert get_texts(rows) == texts and list(rows.table["id"]) == [*"123456789"]


@pytest.mark.parametrize(
    "content, label, expected",
    [
        ('text\n""\na\n""\n', False, ["", "a", ""]),
        ("text\na\n\n  \nb\n\n", False, ["a", "b"]),
        ("text,other\na,1\n,\n,\n", False, ["a"]),
        ("id,text\n1,a\n,\n2,b\n", False, ["a", "b"]),
        ("text,label\na,1\n,\nb,0\n", True, ["a", "b"]),
    ],
)
def test_blank_rows_are_retained_only_if_ids_depend_on_them(read_rows, content, label, expected):
    assert get_texts(read_rows(content, label=label)) == expected


@pytest.mark.parametrize("header", [None, False])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_headerless_columns_are_selected_by_position(read_rows, header, delimiter, quoting):
    texts = [*TEXTS[:5], "video", *TEXTS[6:]]
    options = {"sep": delimiter, "quoting": quoting, "index": False, "header": False}
    content = FRAME.assign(text=texts).to_csv(**options)
    rows = read_rows(content, columns={"text": 3, "label": "1"}, label=True, header=header)
    assert get_texts(rows) == texts and list(rows.table["label"]) == LABELS


def test_headerless_workbook_and_plain_text(read_rows):
    def write_workbook(path):
        FRAME.to_excel(path, header=False, index=False)

    assert get_texts(read_rows(write_workbook, "t.xlsx", {"text": 3}, header=False)) == TEXTS
    texts = ["good, really", "bad", "so, so, so"]
    assert get_texts(read_rows("\n".join(texts), "t.txt", {"text": 1}, header=False)) == texts


def test_ambiguous_first_row_requires_the_header_option(read_rows):
    content = FRAME.to_csv(index=False, header=["Stars", "Number", "Review"])
    with pytest.raises(DataError, match="pass --header or --no-header"):
        read_rows(content, columns={"text": 3})
    assert get_texts(read_rows(content, columns={"text": 3}, header=True)) == TEXTS


@pytest.mark.parametrize("position", [0, 4])
def test_position_out_of_range_is_rejected(read_rows, position):
    with pytest.raises(DataError, match=r"3 column.* numbered from 1"):
        read_rows(FRAME.to_csv(index=False, header=False), columns={"text": position}, header=False)


def test_numeric_names_take_precedence_over_positions(read_rows):
    content = FRAME[["text", "label", "other"]].to_csv(index=False, header=[0, 1, 2])
    rows = read_rows(content, columns={"text": 0, "label": 1}, label=True)
    assert get_texts(rows) == TEXTS and list(rows.table["label"]) == LABELS
    assert get_texts(read_rows(content, run_columns={"text": "0"})) == TEXTS


def test_positions_of_the_training_table_are_not_reused(read_rows):
    assert get_texts(read_rows("text,other\ngood,x\n", run_columns={"text": "2"})) == ["good"]
    with pytest.raises(DataError, match="no column text"):
        read_rows("good,2\nbad,1\n", run_columns={"text": "2"})


@pytest.mark.parametrize("name", ["t.tsv", "t.parquet"])
def test_repeated_column_is_selected_by_position(read_rows, name):
    table = pa.table([LABELS, TEXTS, ["shop"] * 30], ["label", "text", "text"])

    def write_table(path):
        if name == "t.parquet":
            parquet.write_table(table, path)
        else:
            table.to_pandas().to_csv(path, sep="\t", index=False)

    with pytest.raises(DataError, match="at positions 2, 3; select one with --column text="):
        read_rows(write_table, name)
    assert get_texts(read_rows(write_table, name, {"text": 2})) == TEXTS
    assert get_texts(read_rows(write_table, name, {"text": 3})) == ["shop"] * 30


def test_column_selected_by_position_is_not_also_matched_by_name(read_rows):
    with pytest.raises(DataError, match="no column label"):
        read_rows(FRAME.to_csv(index=False), columns={"text": 1}, label=True)


def test_json_object_keys_become_ids(read_rows):
    content = '{"1_60": {"Review": "a", "context": ["b"]}, "text": {"Review": "c"}, "x": 3}'
    rows = read_rows(content, "t.json", {"text": "review"})
    assert (
        list(rows.table["id"]) == ["1_60", "text"]
        and "entry 3" in rows.row_errors.format_messages()[0]
    )
    assert get_texts(read_rows('{"text": "one row", "tags": [{"a": 1}]}', "t.json")) == ["one row"]


@pytest.mark.parametrize(
    "name, options",
    [
        ("t.parquet", {"encoding": "cp1252"}),
        ("t.xlsx", {"encoding": "cp1252"}),
        ("t.parquet", {"header": True}),
        ("t.jsonl", {"header": False}),
    ],
)
def test_options_of_another_format_are_rejected(read_rows, name, options):
    with pytest.raises(ConfigError, match=f"does not apply to .*{name}"):
        read_rows("", name, **options)


def test_long_error_list_is_truncated_and_written_to_a_file(read_rows, tmp_path, monkeypatch):
    rows = read_rows("id,text\n" + "a,good\n" * 501)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(BadRowsError, match="500 row") as exc_info:
        rows.row_errors.check()
    (report,) = tmp_path.glob("kgmsa-rows-*")
    assert str(exc_info.value).splitlines()[21:-1] == [f"  480 more; the full list is in {report}"]
    assert report.read_text().splitlines() == rows.row_errors.format_messages()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(BadRowsError, match="480 more; the full list could not be written"):
        rows.row_errors.check()


@pytest.mark.parametrize(
    "names", [["id", "text", "label"], ["user", "text"], ["label", "text"], ["text", "label"]]
)
@pytest.mark.parametrize("row_count", [4, 12, 60])
def test_multiline_prose_with_commas_round_trips(read_rows, names, row_count):
    generator = random.Random(0)
    lines = ["Hi John, thanks", "However, it broke", "Dear team,", "2019, again", "Yes, no, ok", ""]
    texts = ["\n".join(generator.sample(lines, generator.randint(2, 4))) for _ in range(row_count)]
    frame = pd.DataFrame({"id": range(row_count), "text": texts, "label": (LABELS * 2)[:row_count]})
    frame["user"] = ["".join(generator.choices("abcdef", k=6)) for _ in texts]
    assert get_texts(read_rows(frame[names].to_csv(index=False))) == [*map(str.strip, texts)]


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"good film\n2,awful, cold hotel\n3,the view, at 5"\n4,superb\n',
        'text,label\n"good film,pos\nthe view was 5",neg\nsuperb,pos\n',
        'id, text\n1, "good film\n2, the view was 5"\n3, superb\n',
        'id,title,text\n1,"good,film\n2,view,it was 5"\n3,fine,superb\n',
    ],
)
def test_merged_rows_are_detected_from_the_quoted_cells(read_rows, content):
    with pytest.raises(BadRowsError, match="line 2: one quoted cell spans lines 2-"):
        get_texts(read_rows(content))


@pytest.mark.parametrize("index", [0, 1])
def test_unclosed_quotation_mark_does_not_hide_headerless_rows(read_rows, index):
    texts = [*TEXTS[:index], '"never closed', *TEXTS[index + 1 :]]
    content = "".join(f"{text}\t{label}\n" for text, label in zip(texts, LABELS, strict=True))
    assert get_texts(read_rows(content, "t.tsv", {"text": 1, "label": 2}, label=True)) == texts


def test_commas_are_text_in_a_txt_file_of_one_column(read_rows):
    texts = ["good, cheap", '"fresh" bread, they said', "awful"]
    assert get_texts(read_rows("\n".join(["text", *texts]), "t.txt")) == texts


@pytest.mark.parametrize(
    "content, columns",
    [
        (FRAME.to_json(orient="split"), {}),
        (FRAME.to_json(orient="values"), {"text": 3}),
        (FRAME["text"].to_json(orient="values"), {}),
    ],
    ids=["split", "arrays", "texts"],
)
def test_json_arrays_of_arrays_and_of_texts_are_read(read_rows, content, columns):
    assert get_texts(read_rows(content, "t.json", columns)) == TEXTS


def test_null_in_a_json_array_of_texts_keeps_its_id(read_rows):
    assert get_texts(read_rows('["good", null, "bad"]', "t.json")) == ["good", "", "bad"]
