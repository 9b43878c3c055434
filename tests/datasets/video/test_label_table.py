from collections import Counter

import pytest

from kgmsa.datasets.video import Mosei, Mosi, Sims
from kgmsa.schema import SPLITS, Record

HEADER = "video_id,clip_id,text,label,label_T,label_A,label_V,annotation,mode\n"
ROWS = '-v,0001,"我不想去，真的, 不想去",-0.4,0,,1,Neutral,train\n12,2,NA,,,,,,valid\n'
MOSEI_ROWS = '-v,0001,"我不想去，真的, 不想去",-0.4,Neutral,train,0,,1\n12,2.0,NA,NaN,,valid,,,\n'
SEMICOLON_CSV = (
    "CH-SIMS;;\r\n\r\nMode;Label;Text;Clip_ID;Video_ID;Label_V;Label_T\r\n"
    "Train;-0,4;我不想去，真的, 不想去;0001;-v;1;0\r\n;;;;\r\ndev;;NA;2;12\r\n"
)
EXPECTED = [
    Record(
        "-v$_$0001",
        "我不想去，真的, 不想去",
        "train",
        -0.4,
        unimodal_labels={"text": 0, "vision": 1},
    ),
    Record("12$_$2", "NA", "valid"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize("content", [HEADER + ROWS, ROWS, MOSEI_ROWS, SEMICOLON_CSV])
def test_table_variants_yield_equal_records(write_file, read_corpus, content, encoding):
    records, corpus = read_corpus(write_file("label.csv", content.encode(encoding)), Sims)
    assert records == EXPECTED
    assert "text only" in corpus.notes[0]
    assert corpus.notes[1] == "1 of 2 clips have no label"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "v,1,good,1,,,,,training\n", "line 2: mode must be train, valid or test"),
        (HEADER + "v,1,good,1,,,,,test\nv,2,cut sh", "line 3: mode must be"),
        (HEADER + "v,1,good,high,,,,,test\n", "line 2: label must be a number"),
        (HEADER + "#NAME?,1,good,1,,,,,test\n", "line 2: invalid video_id '#NAME?'"),
        (HEADER + "v,,good,1,,,,,test\n", "line 2: invalid clip_id ''"),
        ("video_id,clip_id,text,label\nv,1,good,1\n", "no column mode"),
    ],
)
def test_invalid_table_error_names_line_or_column(write_file, get_read_error, content, message):
    assert message in get_read_error(write_file("label.csv", content))


@pytest.mark.parametrize("reader", [Mosi, Mosei, Sims])
def test_real_tables_have_the_standard_splits(real_data, read_corpus, reader):
    records, _ = read_corpus(real_data / reader.name, reader)
    assert Counter(record.split for record in records) == dict(
        zip(SPLITS, reader.standard_sizes, strict=True)
    )
    assert len({record.id for record in records}) == len(records)
    assert {len(record.unimodal_labels) for record in records} == {3 if reader is Sims else 0}
