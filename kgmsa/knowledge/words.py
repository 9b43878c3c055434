"""Split text into words with their character spans, and compute lexicon lookup keys."""

import re
import unicodedata
from typing import NamedTuple

#: U+0027 and the characters that are commonly substituted for it.
APOSTROPHE = "['’‘`´ʼ＇]"
CONTRACTION_SUFFIX = r"(?:s|t|m|d|re|ve|ll)\b"

_HAN = "\u3400-\u9fff"
_LETTER_OR_DIGIT = rf"[^\W_{_HAN}]"
#: A decomposed accent does not end a word.
_ALPHANUMERIC_RUN = rf"{_LETTER_OR_DIGIT}+(?:[\u0300-\u036f]{_LETTER_OR_DIGIT}*)*"
# A contraction is one word, or "won't" would match the lexicon's "won".
_WORD = re.compile(rf"[{_HAN}]|{_ALPHANUMERIC_RUN}(?: ?{APOSTROPHE} ?{CONTRACTION_SUFFIX})?", re.I)
_APOSTROPHE_WITH_SPACES = re.compile(f" ?{APOSTROPHE} ?")
#: The characters allowed around a phrase's words. SenticNet's Chinese table has punctuation.
_SEPARATORS = re.compile(r"[-\s_，。、！《》·\x00\u200b\u2060\ufeff]*")
_LETTER_EMOTICON = re.compile(r"[a-z\d][-_]+[a-z\d]", re.I)
_UNDERSCORE_AS_SPACE = re.compile(r"(?<=[^\W_]{2})_|_(?=[^\W_]{2})")


class Word(NamedTuple):
    """A word's lookup key and its character span. A phrase's key has spaces between its parts."""

    key: str
    start: int
    end: int


def split_words(text: str) -> list[Word]:
    """Return each run of letters and digits. Each Chinese character is a separate word."""
    return [Word(_normalize_word(match[0]), *match.span()) for match in _WORD.finditer(text)]


def compute_concept_key(concept: str) -> str:
    """Return the lookup key of ``concept``, which equals the key of its occurrence in a text.

    The key is its lower-case words, joined by spaces. A concept with a symbol, such as ``8-)``,
    ``A+`` or an emoji, is a *literal*: its key is the concept as written.
    """
    concept = concept.strip()
    if len(concept) > 4 and concept.isascii() and concept.replace("_", "").isalnum():
        return " ".join(concept.lower().replace("_", " ").split())  # fast path
    if is_literal(concept):
        return " ".join(_UNDERSCORE_AS_SPACE.sub(" ", concept).replace("’", "'").split())
    return join_word_keys(concept)


def is_literal(concept: str) -> bool:
    """Return whether a concept or key has a symbol that is not just a separator of words."""
    if len(concept) > 4 and concept.replace("_", "").replace(" ", "").isalnum():
        return False  # fast path for nearly all of a lexicon
    symbols, word_count = _WORD.subn("", concept)
    return bool(symbols) and (
        not word_count
        or not _SEPARATORS.fullmatch(symbols)
        or "-" in (concept[0], concept[-1])
        or bool(_LETTER_EMOTICON.fullmatch(concept))
    )


def join_word_keys(text: str) -> str:
    """Return the keys of the words of ``text``, joined by spaces, without any symbols."""
    return " ".join(map(_normalize_word, _WORD.findall(text)))


def _normalize_word(word: str) -> str:
    if word.isalnum() and (word.isascii() or len(word) == 1):
        return word.lower()  # fast path
    return _APOSTROPHE_WITH_SPACES.sub("'", unicodedata.normalize("NFC", word).lower())
