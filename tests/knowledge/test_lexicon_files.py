"""Synthetic entries in the file formats of the published lexicons."""

import pytest

from kgmsa.errors import ConfigError, DataError
from kgmsa.knowledge import KnowledgeConfig, load_lexicon
from kgmsa.settings import load_user_config, parse_settings

VADER = ":{\t-2.0\t0.5\t[-2, -2]\r\nword\t1.0\t0.5\t[1, 1]\r\nword\t2.0\t0.5\t[2, 2]"
NRC_VAD = "word\t0.750\t0.1\t0.2\nbad\t0.250\t0.9\t0.3\ndesk\t0.500\t0.2\t0.4\n"
SENTICNET_MODULE = """senticnet = {}
senticnet['word'] = [0, 0, 0.5, 0, '#joy', None, 'positive', 0.5, 'a', 'b']
senticnet[':\\'('] = ['0', '0', '0', '0', '#fear', '#fear', 'negative', '-0.5', 'a', 'b']
raise SystemExit
"""


@pytest.fixture
def load_values(tmp_path):
    def load(content, scale=None, filename="lexicon.csv"):
        (path := tmp_path / filename).write_bytes(content.encode())
        return load_lexicon(str(path), "en", scale).values

    return load


@pytest.mark.parametrize(
    "filename, content, scale, negative_concept",
    [
        ("lexicon.txt", VADER, None, ":{"),
        ("AFINN-111.txt", "word\t2.5\n:|\t-2.5\nsome kind\t0", None, ":|"),
        ("renamed.txt", "A title\nword\t2.5\nbad\t-2.5\n", (-5, 5), "bad"),
        ("nrc.txt", NRC_VAD, (0, 1), "bad"),
        ("nrc.txt", "Word\tValence\tArousal\tDominance\n" + NRC_VAD, (0, 1), "bad"),
        ("nrc2.txt", "term\tvalence\tarousal\nword\t0.5\t0\nbad\t-0.5\t0\n", None, "bad"),
        ("senticnet.py", SENTICNET_MODULE, None, ":'("),
        ("senticnet.txt", "POLARITY\t\tCONCEPT\npositive\t\tword\nnegative\t\tbad\n", None, "bad"),
        (
            "s.txt",
            "CONCEPT\tPOLARITY\tINTENSITY\nword\tpositive\t.5\nbad\tnegative\t.5",
            None,
            "bad",
        ),
        ("stars.csv", "word,score\nword,4\nA-,2\nokay,3\n", (1, 5), "A-"),
    ],
)
def test_formats_load_on_the_unit_scale(load_values, filename, content, scale, negative_concept):
    assert load_values(content, scale, filename) == {"word": 0.5, negative_concept: -0.5}


def test_a_lexicon_without_negative_values_requires_a_scale(load_values):
    content = "concept,value\ngood,0.6\nterrible,0.07\ndesk,0.5\n"
    with pytest.raises(DataError, match=r"no negative value.*knowledge\.scale=0,1"):
        load_values(content)
    assert load_values(content, (0, 1)) == {"good": 0.2, "terrible": -0.86}
    assert load_values(content, (-1, 1))["terrible"] == 0.07
    with pytest.raises(DataError, match=r"line 3: 0\.07 is not between 0\.1 and 1"):
        load_values(content, (0.1, 1))


def test_scale_is_parsed_and_validated():
    for value in "-4,4", "[-4, 4]":
        user_config = load_user_config(None, [f"scale={value}"], {})
        assert parse_settings(KnowledgeConfig, user_config).scale == (-4, 4)
    with pytest.raises(ConfigError, match="LOW < HIGH"):
        parse_settings(KnowledgeConfig, {"scale": "1,0"})
    with pytest.raises(ConfigError, match=r"needs knowledge\.lexicon"):
        load_lexicon("senticnet", "en", (0, 1))


def test_emoticons_and_emoji_are_not_normalized(load_values):
    expected = {"8-)": 0.7, "3:(": -0.6, "😀": 0.9, "A+": 0.9, "a": -0.1}
    rows = "".join(f"{concept},{value}\n" for concept, value in expected.items())
    assert load_values("concept,value\n" + rows) == expected


@pytest.mark.parametrize(
    "row, is_concept",
    [
        ("Total,1.2", False),
        ("total,1.2", False),
        ("TOTAL:,3", False),
        ("合计,", False),
        ("total,0.1", True),
    ],
)
def test_a_total_row_is_not_a_concept(load_values, row, is_concept):
    values = load_values(f"concept,value\ngood,0.8\ngreat,0.9\nbad,-0.5\n{row}\n")
    assert list(values) == ["good", "great", "bad"] + ["total"] * is_concept


def test_all_conflicting_duplicates_are_reported(load_values, capsys):
    content = "concept,value\nok,1\nwell-done,1\nbad,-1\nOK,0.5\nwell done,0.5\nbad,-1\n"
    with pytest.raises(DataError, match="2 duplicate") as error_info:
        load_values(content)
    assert str(error_info.value).splitlines()[1:] == [
        "  line 2: ok = 1, line 5: OK = 0.5",
        "  line 3: well-done = 1, line 6: well done = 0.5",
    ]
    load_values(VADER)
    assert "is used: word" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    "filename, content, message",
    [
        ("lexicon.csv", "mot,poids\nbon,1\n", "needs the columns"),
        ("lexicon.csv", "word,polarity\ngood,1\n", "line 2: polarity must be positive"),
        ("lexicon.txt", "good\t3\nbad\t-3\n", "line 1: 3 is not between.*knowledge.scale"),
        ("lexicon.py", "senticnet['a'] = [0]\n", "line 1: not a valid SenticNet entry"),
    ],
)
def test_invalid_files_raise_data_error(load_values, filename, content, message):
    with pytest.raises(DataError, match=message):
        load_values(content, filename=filename)
