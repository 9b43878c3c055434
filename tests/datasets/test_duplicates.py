import pytest

from kgmsa.datasets.duplicates import compute_text_key


# Runs store hashes of these keys: a change to an expected value requires a new run format version.
@pytest.mark.parametrize(
    "text, expected",
    [
        (" So  GOOD! ", "sogood"),
        ("RT @user_1: so good https://t.co/x?a=1 <url>", "sogood"),
        ("so goodpic.twitter.com/aB1", "sogood"),
        ("so good @josé http…", "sogood"),
        ("see www.x.com,terrible service", "seeterribleservice"),
        ("http://t.cn/a1这部电影很好，good", "这部电影很好good"),
        ("谢谢@user这部电影很好", "谢谢这部电影很好"),
        ("@小明：很好 @小红 真的", "很好真的"),
        ("me@example.org", "meexampleorg"),
        ("cheap&not good &amp; fast", "cheapnotgoodfast"),
        ("won\x92t won’t won't", "wontwontwont"),
        ("Ｓｔｒａße cafe\u0301", "strassecafé"),
        ("किला", "किला"),
        ("❤\ufe0f !", "❤!"),
        ("https://t.co/x", ""),
    ],
)
def test_text_key_matches_run_format(text, expected):
    assert compute_text_key(text) == expected
