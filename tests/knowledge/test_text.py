import random

import pytest

from kgmsa.knowledge.cleaning import CleaningConfig, clean_text
from kgmsa.knowledge.words import compute_concept_key, split_words

PRETOKENIZED_CONFIG = CleaningConfig(pretokenized=True)


@pytest.mark.parametrize(
    "raw_text, corpus_text",
    [
        ("@Jack It's GREAT!! #Monday http://t.co/x", "<user> it 's great ! !  # monday <url> "),
        ("Won’t wait 45 min... 🙄", "won 't wait <num> min ... emoji_15"),
        ("R&amp;B 👍🏽", "r & b emoji_8"),
    ],
)
def test_raw_and_corpus_tweets_normalize_equally(raw_text, corpus_text):
    assert clean_text(raw_text, PRETOKENIZED_CONFIG) == clean_text(corpus_text, PRETOKENIZED_CONFIG)


def test_hashtags_are_removed_only_with_drop_hashtags():
    tweet = "@Jack so happy #happy #travel www.example.org me@example.org"
    assert clean_text(tweet, CleaningConfig()) == "so happy #happy #travel me@example.org"
    assert clean_text(tweet, CleaningConfig(drop_hashtags=True)) == "so happy me@example.org"
    assert (
        clean_text("so # happy now", CleaningConfig(drop_hashtags=True, pretokenized=True))
        == "so now"
    )


@pytest.mark.parametrize("config", [CleaningConfig(), PRETOKENIZED_CONFIG])
def test_cleaning_is_invariant_to_whitespace(config):
    generator = random.Random(0)
    for _ in range(200):
        words = generator.choices(["a", "#b", "<user>", "it", "'s", "…", "好", "7"], k=5)
        padded = (
            "".join(generator.choice([" ", "  ", "\t", "\n", "\xa0"]) + word for word in words)
            + " "
        )
        assert clean_text(padded, config) == clean_text(" ".join(words), config)


def test_split_words_returns_keys_and_spans():
    text = "I won 't, Café_2 很好!"
    words = split_words(text)
    assert [word.key for word in words] == ["i", "won't", "café", "2", "很", "好"]
    assert [text[word.start : word.end] for word in words] == [
        "I",
        "won 't",
        "Café",
        "2",
        "很",
        "好",
    ]


def test_concept_keys_are_normalized_like_text():
    assert compute_concept_key("First-Class_seat") == "first class seat"
    assert compute_concept_key("买_礼物") == "买 礼 物"
    assert compute_concept_key("Nai\u0308ve") == compute_concept_key("naïve\u200b") == "naïve"
    assert (
        compute_concept_key("注意。") == "注 意"
        and compute_concept_key("Can’t stand") == "can't stand"
    )


@pytest.mark.parametrize("concept", ["8-)", "A+", "B-", "c++", ":D", "o_O", "-_-", "😀", "[泪]"])
def test_concept_key_preserves_literals(concept):
    assert compute_concept_key(concept) == concept
