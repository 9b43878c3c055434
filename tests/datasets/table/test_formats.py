import json

import pandas as pd
import pytest
from openpyxl import Workbook

from kgmsa import Record
from kgmsa.datasets.table import Table, convert_to_row
from kgmsa.datasets.table.reader import TableOptions
from kgmsa.errors import BadRowsError, ConfigError, DataError
from kgmsa.utils.tables import formats

HEADER = ["id", "text", "label", "split"]
ROWS = [
    ["007", "NA", 0.5, "train"],
    ["1e3", "null", -1.25, "train"],
    ["9007199254740993", 'it’s a "cliché"; or, not', 2.0, "valid"],
]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
VALID_CSV = FRAME.to_csv(index=False)


def get_cells(records):
    return [[record.id, record.text, record.label, record.split] for record in records]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(VALID_CSV, name) for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")],
        (FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"), "cp1252"),
        (FRAME.to_csv(index=False, sep="\t"), "utf-16"),
        (FRAME.rename(columns=lambda name: f" {name.upper()}").to_csv(), "utf-8"),
        (VALID_CSV.replace("é", "e\N{COMBINING ACUTE ACCENT}"), "utf-8"),
        (VALID_CSV.replace("train\n", "train\n\n,,,\n"), "utf-8"),
        (f"Text, by month\n\n{VALID_CSV}", "utf-8"),
    ],
)
def test_delimited_variants_yield_equal_records(read_table, text, encoding):
    records, corpus = read_table(text, encoding=encoding)
    assert get_cells(records) == ROWS
    assert "ignored" in str(corpus.notes) or text.count("\n") == 4


@pytest.mark.parametrize(
    "name, write",
    [
        ("t.JSONL", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("t.json", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("t.json", lambda path: FRAME.to_json(path, orient="records", indent=2)),
        ("t.json", lambda path: FRAME.set_index("id").to_json(path, orient="index", indent=2)),
        ("t.json", lambda path: FRAME.to_json(path, orient="index")),
        ("t.json", lambda path: FRAME.to_json(path, orient="table")),
        ("t.json", FRAME.to_json),
        ("t.json", lambda path: path.write_text(json.dumps(FRAME.to_dict("list")))),
        ("t.parquet", FRAME.to_parquet),
        ("t.xlsx", lambda path: FRAME.to_excel(path, startrow=2, index=False)),
    ],
)
def test_file_formats_yield_equal_records(read_table, tmp_path, name, write):
    write(tmp_path / name)
    assert get_cells(read_table(tmp_path / name)[0]) == ROWS


def test_in_memory_tables_yield_equal_records(read_table):
    records = [
        convert_to_row(Record(name, text, split, label)) for name, text, label, split in ROWS
    ]
    for table in FRAME, FRAME.to_dict("records"), records:
        assert get_cells(read_table(table)[0]) == ROWS


def test_large_integer_ids_keep_precision_with_null_id(read_table, tmp_path):
    frame = FRAME.assign(id=pd.array([2**53 + 1, None, 7], "Int64"))
    frame.to_parquet(tmp_path / "t.parquet")
    for table in frame, tmp_path / "t.parquet":
        assert [record.id for record in read_table(table, skip_bad_rows=True)[0]] == [
            "9007199254740993",
            "7",
        ]


def test_gb18030_is_detected_in_mostly_ascii_file(read_table):
    padding = "".join(
        f"a{index},the film was rather long but good,1.5,train\n" for index in range(400)
    )
    text = (
        f"id,text,label,split\n{padding}z,这部电影真的很好看,1,valid\n{padding.replace('a', 'b')}"
    )
    records, corpus = read_table(text.replace("trbin", "train"), encoding="gb18030")
    assert records[400].text == "这部电影真的很好看" and "gb18030" in corpus.notes[0]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize(
    "text, encoding",
    [
        ("très bien", "cp1252"),
        ("очень хороший фильм", "cp1251"),
        ("it’s what I didn’t want", "mac_roman"),
        ("この映画はとても面白かったです", "cp932"),
        ("no byte order mark", "utf-16-le"),
    ],
)
def test_encoding_setting_overrides_detection(tmp_path, name, text, encoding):
    frame = FRAME.assign(text=text)
    json_lines = frame.to_json(orient="records", lines=True, force_ascii=False)
    content = frame.to_csv(index=False) if name == "t.csv" else json_lines
    (tmp_path / name).write_bytes(content.encode(encoding))
    corpus = Table(TableOptions(encoding=encoding)).read(tmp_path / name)
    assert [record.text for record in corpus.records] == [text] * 3


def test_workbook_row_longer_than_header_is_rejected(read_table, tmp_path):
    workbook = Workbook()
    for row in HEADER, *ROWS, [*ROWS[0], "the rest of a text that was split at a comma"]:
        workbook.active.append(row)
    workbook.save(tmp_path / "split.xlsx")
    with pytest.raises(DataError, match="5 cells for 4 columns"):
        read_table(tmp_path / "split.xlsx")


def test_worksheet_with_table_is_selected(read_table, tmp_path):
    workbook = Workbook()
    workbook.active.append(["About these reviews"])
    for row in HEADER, *ROWS:
        (workbook["Data"] if "Data" in workbook else workbook.create_sheet("Data")).append(row)
    workbook.save(path := tmp_path / "t.xlsx")
    assert get_cells(read_table(path)[0]) == ROWS
    workbook.copy_worksheet(workbook["Data"])
    workbook.save(path)
    with pytest.raises(DataError, match=r"several sheets with matching columns \(Data, Data Copy"):
        read_table(path)


def test_column_mapping_selects_custom_names(read_table):
    text = VALID_CSV.replace("text,label,split", "Review,Stars,split,text")
    assert get_cells(read_table(text, columns={"text": "review", "label": "STARS"})[0]) == ROWS
    assert read_table(VALID_CSV, columns={"id": None})[0][0].id == "1"
    with pytest.raises(DataError, match=r"--column label=NAME.*'review', 'stars'"):
        read_table(text)
    with pytest.raises(DataError, match="no column 'body', which was specified for text"):
        read_table(VALID_CSV, columns={"text": "body"})
    with pytest.raises(ConfigError, match="unknown key 'txt' in columns"):
        read_table(VALID_CSV, columns={"txt": "text"})


@pytest.mark.parametrize("last_line", ["Total,,1.25,train", "z,合计：,1.25,train"])
def test_totals_row_is_rejected(read_table, last_line):
    with pytest.raises(BadRowsError, match="line 5: the row appears to contain totals"):
        read_table(VALID_CSV + last_line)
    assert get_cells(read_table(VALID_CSV + last_line, skip_bad_rows=True)[0]) == ROWS


@pytest.mark.parametrize("last_line", ["z,total bliss,1,train", "total,a text,1,train"])
def test_sample_containing_word_total_is_accepted(read_table, last_line):
    assert len(read_table(VALID_CSV + last_line)[0]) == len(ROWS) + 1


def test_bad_rows_are_listed_and_skipped_only_on_request(read_table):
    errors_by_line = {
        "a,too,1,train,,many": "6 cells for 5 columns",
        'b,"quoted" badly,1,train': "quotation marks",
        "007,twice,1,train": "also in line 2",
        ",no id,1,train": "the id is empty",
        f"c,{'x' * 200_000},1,train": "200,000 characters",
        "d,word,n/a,train": "'n/a' is not a number",
        "e,none,,train": "label is empty",
        "f,where,1,holdout": "not 'holdout'",
        "g,gone,1,train,gone.jpg": "gone.jpg' is not a readable file",
        "h,far,1,train,https://example.invalid/a.jpg": "is a URL",
        "id,text,label,split,image": "duplicates the header",
        'i,grouped,"1,234",train': "ambiguous",
    }
    text = VALID_CSV.replace("split", "split,image") + "\n".join(errors_by_line)
    with pytest.raises(BadRowsError, match=r"(?s)12 row.*--skip-bad-rows") as exc_info:
        read_table(text)
    error_lines = str(exc_info.value).splitlines()[1:-1]
    for line_number, (error_line, message) in enumerate(
        zip(error_lines, errors_by_line.values(), strict=True), 5
    ):
        assert f"table.csv, line {line_number}: " in error_line and message in error_line
    records, corpus = read_table(text, skip_bad_rows=True)
    assert get_cells(records) == ROWS and corpus.bad_rows.format_messages() == [
        error_line.strip() for error_line in error_lines
    ]


def test_bad_json_lines_are_listed(read_table):
    lines = [*map(json.dumps, FRAME.to_dict("records")), "{oops", "3", '{"id":1,"text":["a"]}']
    pattern = (
        r"(?s)line 4: invalid JSON.*line 5: expected an object.*line 6: text must be one value"
    )
    lines.append('{"text":"a","label":1,"label":0}')
    pattern += r".*line 7: invalid JSON: the key 'label' occurs 2 times"
    with pytest.raises(BadRowsError, match=pattern):
        read_table("\n".join(lines), "t.jsonl")


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("t.csv", "", "empty"),
        ("t.csv", "text,label\n", "no rows"),
        ("t.csv", "good,1\nbad,0\n", "no column text.*header row is missing.*position"),
        ("t.csv", "text,label,Text\na,1,b\n", "more than one column named text"),
        ("t.json", '[{"text": "a"},\n{oops}]', "not valid JSON.*line 2"),
        ("t.json", '{"a": {"text": "x"}, "a": {"text": "y"}}', "the key 'a' occurs 2 times"),
        ("t.json", '{"train": [{"text": "x"}], "test": [{"text": "y"}]}', "several arrays"),
        ("t.json", '{"text": ["a", "b"], "label": [1]}', "differ in length"),
        ("t.json", "3", "array or object"),
        ("t.json", "[]", "no rows"),
        ("t.jsonl", "", "no rows"),
        ("t.parquet", VALID_CSV, "as Parquet"),
        ("t.xlsx", VALID_CSV, "as a spreadsheet"),
        ("t.ods", VALID_CSV, "save it as .csv"),
    ],
)
def test_invalid_table_error_names_file(read_table, name, text, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_table(text, name)


def test_table_above_size_limit_is_rejected(read_table, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 10)
    with pytest.raises(DataError, match="larger than the limit"):
        read_table(VALID_CSV)


def test_split_seed_is_rejected_for_a_complete_split(read_table):
    with pytest.raises(ConfigError, match="split_seed does not apply"):
        read_table(VALID_CSV, split_seed=1)
