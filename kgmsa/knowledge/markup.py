"""Regular expressions for links, mentions and hashtags, in scripts with and without spaces.

Where the end of one is ambiguous, the patterns match the shorter span, so that no text is lost.
"""

import re

#: Scripts in which no space follows a word: Han, kana, Thai, Lao, Tibetan, Myanmar and Khmer.
#: Hangul is included because particles attach directly to a link or handle.
_UNSPACED_RANGES = (
    "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
    "\u3041-\u30fa\u30fc-\u30ff\uff66-\uff9f\u0e00-\u109f\u1780-\u17ff"
    "\u1100-\u11ff\u3131-\u318e\uac00-\ud7a3"
)
_UNSPACED = f"[{_UNSPACED_RANGES}]"
#: A word character of any other script.
_SPACED = rf"[^\W{_UNSPACED_RANGES}]"
#: A word character in a link or handle, which ends where ASCII changes to a non-Latin script.
_NAME_CHARACTER = rf"(?:[a-zA-Z0-9_]|(?!(?<=[a-zA-Z0-9])[^\x00-\u02ff\u1e00-\u1eff]){_SPACED})"

# A dot before a word that ends the token starts a sentence, if that word is capitalised, follows
# a generic top-level domain or is too long for a file extension: "x.cn/a.Bad", "x.com.bad",
# "x.cn/a.terrible".
_SENTENCE_START = (
    r"(?:\.(?-i:[A-Z][a-z]*+)|(?<=\.(?:com|org|net|edu|gov))\.[a-z]{3,}+"
    r"|\.(?-i:[a-z]{5,}+)(?<!html)(?![-?=&\#%]\w))"
    r"(?![a-z\d/_]|\.(?-i:[a-z]))"
)
_DOT = rf"(?!{_SENTENCE_START})\."
_LABEL = rf"(?:{_NAME_CHARACTER}|-){{1,63}}+"
_DOMAIN = rf"{_LABEL}\.(?:{_LABEL}(?={_DOT})\.){{0,16}}{_NAME_CHARACTER}++"
# Other punctuation belongs to a link only if URL syntax follows it.
_PUNCTUATION = r"[,;:!?'](?=[-a-z\d_.,:!+\[\]]{0,64}?(?:[/=]|%[\da-f]{2}|\d\.\d))"
_PATH_CHARACTER = (
    rf"_\([-a-z\d_%,.]{{1,64}}\)|{_NAME_CHARACTER}|[-/%=&+~]|\[[a-z\d_]{{0,32}}\](?==)"
    rf"|{_PUNCTUATION}|(?:{_DOT}|[#$*]|(?<=[/=])@)(?={_SPACED}|[-/%!])|\?(?=\d)"
)
_LINK = re.compile(
    rf"""
    <url>
    | (?:
        (?:https?|ftp):// (?:[-a-z\d_.:%]{{1,64}}@)? (?:{_DOMAIN}|{_LABEL})?
        | https?:/?(?=…)
        | www\.(?<!{_SPACED}www\.) {_DOMAIN}
    )
    (?::\d{{2,5}}(?!{_SPACED}))?
    (?:(?=[/?\#]) (?:{_PATH_CHARACTER})*+)?
    (?:\.?…(?!\S))?  # Twitter truncates links with an ellipsis.
    """,
    re.IGNORECASE | re.VERBOSE,
)

# In an unspaced script, the next space may end either the handle or a clause typed directly after
# it. The characters after "@" are therefore a handle only if they contain no Chinese function word
# or hiragana, and either number at most 4 and precede a delimiter, or number exactly 2.
_HANDLE_CHARACTER = rf"(?![太很真挺最不没别了吗呢吧啊这那是也都又还就\u3041-\u3096]){_UNSPACED}"
_UNSPACED_HANDLE = (
    rf"(?:{_HANDLE_CHARACTER}[-\d_]*+){{1,4}}+(?=[:：@＠\u200b]|\s++\S)"
    rf"|(?:{_HANDLE_CHARACTER}){{2}}(?!{_UNSPACED}|\w)"
)
_UNSPACED_TAG = (
    rf"(?:{_UNSPACED}(?:{_SPACED}|-)*+){{1,8}}+(?=[\s:：@＠#\u200b])"
    rf"|{_UNSPACED}{{2}}(?!{_UNSPACED}|\w)"
)
_MENTION = re.compile(
    rf"""
    (?i:<user>)
    | @(?:(?<=//@)|(?<=回复@)) [-\w]{{1,30}}(?=[:：])  # Weibo's repost and reply syntax
    | [@＠](?<!{_SPACED}.)(?<![@＠].)
      (?!(?<={_UNSPACED}.){_LABEL}\.[a-z]{{2}})  # an e-mail address with an unspaced local part
      (?:{_NAME_CHARACTER}++(?:@{_NAME_CHARACTER}++)*|{_UNSPACED_HANDLE})
    """,
    re.VERBOSE,
)

#: Weibo's ``#topic#``, or a delimited name.
UNSPACED_HASHTAG = re.compile(
    rf"#(?:{_UNSPACED}\w{{0,31}}#|{_SPACED}++{_UNSPACED}\w{{0,31}}#(?!{_SPACED})|{_UNSPACED_TAG})"
)
HASHTAG = re.compile(f"#{_SPACED}+")
PRETOKENIZED_HASHTAG = re.compile(f"# {_SPACED}+")


def replace_links(text: str, replacement: str) -> str:
    """Replace each link, and Twitter2019's ``<url>``."""
    lowercase_text = text.lower()
    # Substring searches are much faster than the pattern, and most texts have no link.
    has_marker = any(marker in lowercase_text for marker in ("://", "http", "www.", "<url>"))
    return _LINK.sub(replacement, text) if has_marker else text


def replace_mentions(text: str, replacement: str) -> str:
    """Replace each ``@handle``, and Twitter2019's ``<user>``."""
    has_marker = "@" in text or "＠" in text or "<" in text
    return _MENTION.sub(replacement, text) if has_marker else text
