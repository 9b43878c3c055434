import pytest

from kgmsa.errors import DataError
from kgmsa.utils.tables import parse_numbers, read_delimited_frame

COLUMNS = ("word", "value")


@pytest.fixture
def read_csv_text(tmp_path):
    def read_csv_text(text, encoding="utf-8", headerless=None):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        table = read_delimited_frame(path, COLUMNS, headerless)
        return table.assign(value=parse_numbers(table, "value", path))

    return read_csv_text


def get_pairs(table):
    return list(zip(table["word"], table["value"], strict=True))


@pytest.mark.parametrize("headerless", [None, COLUMNS])
@pytest.mark.parametrize(
    "text",
    [
        "word,value\nNA,0.5\n0001,-1\n",
        "word;value\r\nNA;0,5\r\n0001;-1\r\n",
        "word\tvalue\rNA\t.5\r0001\t\N{MINUS SIGN}1",
        ' Value , WORD \n"0,5", NA\n-1.0, "0001"\n',
        "My words, 2024\n\nword,value,,\n,,,\nNA,0.5,,\n\n0001,-1\n\n",
        "sep=;\n;word;note;value\n0;NA;;0,5\n1;0001;x;-1\n",
    ],
)
def test_csv_dialects_parse_identically(read_csv_text, text, headerless):
    assert get_pairs(read_csv_text(text, headerless=headerless)) == [("NA", 0.5), ("0001", -1)]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        *[("这部电影真的很好看", name) for name in ("utf-8", "utf-8-sig", "utf-16", "gb18030")],
        ("it’s a cliché", "utf-8"),
        ("it’s a cliché", "cp1252"),
        ("😀😀 ¯\\_(ツ)_/¯", "utf-8"),
    ],
)
def test_encoding_is_detected(read_csv_text, word, encoding):
    assert get_pairs(read_csv_text(f"word,value\n{word},1\n", encoding)) == [(word, 1)]


def test_gb18030_is_detected_among_many_ascii_rows(read_csv_text):
    ascii_rows = "".join(f"word {index} of a long and plain list,1\n" for index in range(400))
    table = read_csv_text(f"word,value\n{ascii_rows}这部电影真的很好看,1\n{ascii_rows}", "gb18030")
    assert table["word"].iloc[400] == "这部电影真的很好看"


def test_index_is_the_line_number(read_csv_text):
    table = read_csv_text('title\nword,value\n\n"two\nlines",1\nlast,2\n')
    assert table["word"].to_dict() == {4: "two\nlines", 6: "last"}


@pytest.mark.parametrize("text", ["word,0.5\nbad,-0.5\n", "word;0,5\nbad;-0,5\n"])
def test_missing_header_requires_headerless_columns(read_csv_text, text):
    assert get_pairs(read_csv_text(text, headerless=COLUMNS)) == [("word", 0.5), ("bad", -0.5)]
    with pytest.raises(DataError, match="needs a header row that names the columns word, value"):
        read_csv_text(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("word,value\n", "no rows"),
        ("word,score\ngood,1\n", "line 1: the header has no column value"),
        ("word,value,Value\ngood,1,2\n", "more than one column named value"),
        ("word,value\ngood,0,5\n", "line 2: 3 cells for 2 columns"),
        ('word,value\nfine,1\n"good,1\nbad,-1\n', "line 3: .* quotation marks"),
        ("word,value\ngood,1\n\nbad,low\n", "line 4: value must be a number, not 'low'"),
        ("word,value\ngood\n", "line 2: value must be a number, not ''"),
        ("word,value\ngood,inf\n", "must be a number"),
        ("word;value\ngood;1,234.5\n", "must be a number"),
    ],
)
def test_invalid_table_raises_descriptive_error(read_csv_text, text, message):
    with pytest.raises(DataError, match=f"table.csv.*{message}"):
        read_csv_text(text, headerless=COLUMNS)


def test_missing_file_raises_data_error(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv: No such file"):
        read_delimited_frame(tmp_path / "absent.csv", COLUMNS)
