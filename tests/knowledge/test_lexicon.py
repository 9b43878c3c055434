import math
import random

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from kgmsa.errors import DataError
from kgmsa.knowledge import (
    Exclusions,
    KnowledgeConfig,
    Lexicon,
    Matcher,
    attribute_columns,
    load_lexicon,
)


def match_words(text, values, stem=True, **config):
    exclusions = Exclusions.from_config(KnowledgeConfig(**config))
    matcher = Matcher(Lexicon("", "", values), exclusions, stem)
    matches = {text[word.start : word.end]: matcher.value(word.key) for word in matcher.words(text)}
    return {word: None if math.isnan(value) else value for word, value in matches.items()}


def test_longest_match_does_not_cross_punctuation():
    values = {"ice": -0.1, "ice cream": 0.5, "ice cream cone": 0.7, "cone": 0.1}
    expected = {"Ice-cream cone": 0.7, "ice cream": 0.5, "cone": 0.1}
    assert match_words("Ice-cream cone ice cream, cone", values) == expected


def test_stem_fallback_requires_consistent_polarity():
    values = {"love": 0.8, "loved": 0.1, "care": 0.6, "careful": -0.2}
    expected = {"loved": 0.1, "loving": 0.8, "caring": None}
    assert match_words("loved loving caring", values) == expected
    assert match_words("loving", values, stem=False) == {"loving": None}


def test_excluded_words_remain_unmatched_nodes(tmp_path):
    values = {"the": 0.2, "gay": -0.5, "gay bar": -0.4, "bar": 0.1, "so much": 0.3, "atheist": -1}
    matches = match_words("the gay bar so much atheistic", values)
    assert {word for word, value in matches.items() if value} == {"bar"} and len(matches) == 6
    assert match_words("gay", values, exclude_identity_terms=False) == {"gay": -0.5}
    (exclusions_path := tmp_path / "custom.txt").write_text("Bar\r\n\r\n", "utf-16")
    assert match_words("bar", values, exclusions=str(exclusions_path)) == {"bar": None}


LITERALS = {"8-)": 0.7, ":(": -0.5, ":((": -0.9, "A+": 0.9, ":p": 0.1, ":P": 0.2, "):": -0.4}
LITERALS |= {":3": 0.3, "o_o": -0.1, "👎": -0.8, "❤\ufe0f": 0.6, "[泪]": -0.3, "l'ennui": -0.2}


@pytest.mark.parametrize(
    "text, expected",
    [
        ("number 8 8-) 18-)", {"8-)": 0.7}),
        ("an A+, a+ or A", {"A+": 0.9, "a+": 0.9}),
        ("sad:(( :( :p :P note:please", {":((": -0.9, ":(": -0.5, ":p": 0.1, ":P": 0.2}),
        ("(2019): won 10:3, o o", {}),
        ("): :3 O_o", {"):": -0.4, ":3": 0.3, "O_o": -0.1}),
        ("差👎🏽了❤[泪]泪", {"👎": -0.8, "❤": 0.6, "[泪]": -0.3}),
        ("l’ennui", {"l’ennui": -0.2}),
    ],
)
def test_literals_match_as_written(text, expected):
    matches = match_words(text, LITERALS)
    assert {word: value for word, value in matches.items() if value} == expected


def test_emoticons_match_in_pretokenized_text():
    matcher = Matcher(Lexicon("", "", LITERALS), Exclusions(), stem=False, pretokenized=True)
    values = [matcher.value(word.key) for word in matcher.words("late : ( ( now ) : p")]
    np.testing.assert_equal(values, [np.nan, -0.9, np.nan, np.nan])


def test_word_spans_are_disjoint_and_cover_every_letter():
    matcher = Matcher(Lexicon("", "", LITERALS | {"so bad": -1}), Exclusions(), stem=False)
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices([*LITERALS, "so", "bad", "好", "7", " ", " ", "-"], k=8))
        indices = [i for word in matcher.words(text) for i in range(word.start, word.end)]
        assert indices == sorted(set(indices))
        assert {i for i, character in enumerate(text) if character.isalnum()} <= set(indices)


def test_chinese_is_segmented_by_longest_match():
    values = {"高 兴": 0.8, "高": 0.1, "的": 0.9}
    assert match_words("我们高兴的，高", values) == {
        "我们": None,
        "高兴": 0.8,
        "的": None,
        "高": 0.1,
    }


def test_attribute_columns_respect_negative_zero():
    columns = attribute_columns(np.array([-0.0, 0.19, -0.2, 0.79, -1.0]))
    assert columns.tolist() == [[0, 2], [1, 2], [0, 3], [1, 5], [0, 6]]


def test_senticnet_loads_all_entries():
    pytest.importorskip("senticnet")
    english, chinese = load_lexicon("senticnet", "en"), load_lexicon("senticnet", "zh")
    assert len(english.values) > 199_000 and len(chinese.values) > 23_000
    assert english.values["terrible"] < 0 < english.values["first class"]
    assert math.copysign(1, english.values["irritating"]) == -1
    assert english.values[":("] < 0 < english.values["<3"] and "3" not in english.values


def test_custom_table_and_senticnet_spreadsheet_load_equal_values(tmp_path):
    (tmp_path / "custom.csv").write_text(
        "My words\n\nValue;Concept\n0,5;Well_done\n-1;null\n0;chair\n"
    )
    columns = ["CONCEPT", "POLARITY VALUE", "POLARITY INTENSITY"]
    sheet = pd.DataFrame([["well_done", "positive", 0.5], ["null", "negative", 1]], columns=columns)
    sheet.to_excel(tmp_path / "custom.xlsx", index=False)
    sheet.to_excel(tmp_path / "offset.xlsx", index=False, startrow=2)
    workbook = Workbook()
    workbook.active.append([*columns, "SEMANTICS", "SEMANTICS"])
    for row in sheet.itertuples(index=False):
        workbook.active.append([*row, "one", "two", "past the header"])
    workbook.save(tmp_path / "wide.xlsx")
    for name in "custom.csv", "custom.xlsx", "offset.xlsx", "wide.xlsx":
        assert load_lexicon(str(tmp_path / name), "en").values == {"well done": 0.5, "null": -1}


@pytest.mark.parametrize(
    "content, message",
    [
        ("concept,value\nfine,4\n", "line 2: 4 is not between"),
        ("concept,value\nok,1\nOK,-1\n", "line 2: ok = 1, line 3: OK = -1"),
        ("concept,x\na,1\n", "'value'"),
    ],
)
def test_invalid_lexicon_raises_data_error(tmp_path, content, message):
    (path := tmp_path / "custom.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        load_lexicon(str(path), "en")
