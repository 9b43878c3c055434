import random
import subprocess
import sys

import pytest

from kgmsa.knowledge.cleaning import CleaningConfig, clean_text
from kgmsa.knowledge.words import split_words

DEFAULT_CONFIG, PRETOKENIZED_CONFIG = CleaningConfig(), CleaningConfig(pretokenized=True)
LINKS = [
    "https://t.cn/A6x2",
    "HTTP://EXAMPLE.COM/A",
    "www.Example.co.uk",
    "http://localhost:8080/a",
    "https://user:pw@a-b.example.org/a/b.html?x=1&copy=2&y[]=a%20b#top",
    "https://en.wikipedia.org/wiki/Up_(film)",
    "https://de.wikipedia.org/wiki/München",
    "https://ru.wikipedia.org/wiki/Москва",
    "https://news.example.cn/a.shtml",
    "https://example.cn/search.action?q=1",
    "https://maps.example.com/@40.7,-74.0,15z/data=x",
    "https://web.archive.org/web/2020/http://example.com/",
]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("订单2见https://t.cn/A6x2，质量太差了", "订单2见 ，质量太差了"),
        ("看这个http://example.com/a1太难吃了", "看这个 太难吃了"),
        ("见www.x.comひどい", "见 ひどい"),
        ("see www.x.com,terrible service", "see ,terrible service"),
        ("www.x.com.terrible www.x.com?bad www.x.com-poor", ".terrible ?bad -poor"),
        ("http://t.co/a.Terrible http://t.co/a...bad", ".Terrible ...bad"),
        ("(http://t.co/a)bad http://t.co/a\u200bpoor", "( )bad poor"),
        ("cut http://t.co/ab… http:/…", "cut"),
        ("awww.so.cute www...bad", "awww.so.cute www...bad"),
        ("谢谢@小李 真好吃", "谢谢 真好吃"),
        ("@淘宝客服 @小王123：太差了", "：太差了"),
        ("@客服垃圾http://t.cn/a 退货", "@客服垃圾 退货"),
        ("@小李http://t.cn/a太差", "太差"),
        ("http://t.co/a.terrible www.x.cn.awful", ".terrible .awful"),
        ("http://t.co/aужасно www.x.comसेवा @jack1سيء", "ужасно सेवा سيء"),
        ("谢谢@小李，真好吃", "谢谢 ，真好吃"),
        ("谢谢@jack_1真好吃", "谢谢 真好吃"),
        ("好//@一个名字特别特别长的用户:差", "好// :差"),
        ("@jack@jill @José,bad", ",bad"),
        ("R&amp;B &#39;ok&#x27; &amp;lt;", "R&B 'ok' &lt;"),
    ],
)
def test_only_the_url_or_mention_is_removed(text, expected):
    assert clean_text(text, DEFAULT_CONFIG) == expected


@pytest.mark.parametrize(
    "text",
    [
        "@小王这家店太难吃了",
        "@客服太差了，很失望",
        "@客服这个产品太差了 很失望",
        "@客服太差了 退货",
        "@客服太差 退货",
        "@客服态度恶劣 退货",
        "@客服垃圾#吐槽#",
        "@客服bad service",
        "ランチ@渋谷まずい もう行かない",
        "me@example.org 张三@163.com",
        "cheap&not good &notit; a&copy=1",
        "café… naïve ÉTÉ’s",
    ],
)
def test_ambiguous_text_is_unchanged(text):
    assert clean_text(text, DEFAULT_CONFIG) == text


def test_trailing_whitespace_does_not_delimit_a_mention():
    assert clean_text("@客服垃圾 \n", DEFAULT_CONFIG) == "@客服垃圾"


def test_keep_mentions():
    assert clean_text("@jack hi www.x.com", CleaningConfig(keep_mentions=True)) == "@jack hi"
    config = CleaningConfig(keep_mentions=True, pretokenized=True)
    assert clean_text("@Jack hi", config) == clean_text("<user> hi", config) == "@ user hi"


@pytest.mark.parametrize("pretokenized", [False, True])
def test_dropping_hashtags_keeps_the_following_sentence(pretokenized):
    config = CleaningConfig(drop_hashtags=True, pretokenized=pretokenized)
    for text in "#美食#这家店太难吃", "#fail这家店太难吃", "#美食 这家店太难吃":
        assert clean_text(text, config) == "这家店太难吃"
    assert "美食这家店太难吃" in clean_text("#美食这家店太难吃", config)


@pytest.mark.parametrize("config", [DEFAULT_CONFIG, PRETOKENIZED_CONFIG])
@pytest.mark.parametrize("apostrophe", ["\x92", "Â\x92", "â€™", "&#146;", "’", "‘", "´", "`", "ʼ"])
def test_apostrophe_variants_are_normalized(apostrophe, config):
    words = split_words(clean_text(f"the lamp won{apostrophe}t work", config))
    assert [word.key for word in words] == ["the", "lamp", "won't", "work"]


@pytest.mark.parametrize(
    "config", [DEFAULT_CONFIG, PRETOKENIZED_CONFIG, CleaningConfig(lowercase=True)]
)
def test_cleaning_preserves_exactly_the_letters_outside_urls_and_mentions(config):
    spaced = ["terrible", "Not", "copy", "café", "плохо", "a"]
    unspaced = ["质量太差了", "好", "ひどい", "แย่มาก", "별로예요"]
    separators = [" ", "\n", *',;!?)"，。！…—', "...", "😀"]
    generator = random.Random(0)
    for _ in range(2000):
        text = expected = ""
        for _ in range(3):
            word = generator.choice(spaced + unspaced)
            markup = generator.choice([*LINKS, "@jack_1", "@小李 ", "&"])
            separator = generator.choice(separators + [""] * 9 * (word in unspaced))
            if markup == "&":
                separator = ""
            end = generator.choice([" ", "，"] + [""] * (word in unspaced and markup != "&"))
            text += markup + separator + word + end
            expected += word
        actual = clean_text(text, config).replace("emoji", "")
        assert [*filter(str.isalpha, actual.lower())] == [*filter(str.isalpha, expected.lower())]


def test_ftfy_is_imported_only_when_needed():
    program = (
        "import sys; from kgmsa.knowledge.cleaning import CleaningConfig, clean_text;"
        "clean_text('café & it’s 好', CleaningConfig()); assert 'ftfy' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
