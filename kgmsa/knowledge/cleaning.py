"""Normalize corpus text and user input to the same format."""

import re

from kgmsa.knowledge import markup
from kgmsa.knowledge.words import APOSTROPHE, CONTRACTION_SUFFIX
from kgmsa.settings import settings

_INVISIBLE = re.compile("[\x00\u200b\u2060\ufeff]")
#: A C1 control, or a UTF-8 lead byte and its successor, decoded as Latin-1 or Windows-1252.
_POSSIBLE_MOJIBAKE = re.compile("[\x80-\x9f\xc2-\xf4](?:(?<=[\x80-\x9f])|[^\x00-\x7f])")
_ENTITY = re.compile(r"&#?\w+;")
_PICTOGRAPH = "[\U0001f000-\U0001faff\u2600-\u27bf\u2b50][\ufe0f\U0001f3fb-\U0001f3ff]*"
_EMOJI = re.compile(f"emoji_[0-9]+|{_PICTOGRAPH}(?:\u200d{_PICTOGRAPH})*")
_NUMBER = re.compile(r"<num>|\b\d+(?:[.,:]\d+)*\b")
_APOSTROPHE_VARIANT = re.compile(rf"{APOSTROPHE}(?:(?<=’)|(?<=\w.)(?={CONTRACTION_SUFFIX}))")
_TWEET_TOKEN = re.compile(rf"'{CONTRACTION_SUFFIX}|\w+(?:-\w+)*|\.{{2,}}|\S")


@settings
class CleaningConfig:
    """Text cleaning settings. Links and extra whitespace are always removed.

    Args:
        lowercase: Lower-case the text.
        drop_hashtags: Drop each hashtag with its word, as the MMKT paper does.
        pretokenized: Normalize text to Twitter2019's format: lower case, spaces around
            punctuation, ``0`` for each number and ``emoji`` for each pictograph.
        keep_mentions: Keep ``@handle``. With ``pretokenized``, each becomes ``@ user``,
            because Twitter2019 has no handles.
    """

    lowercase: bool = False
    drop_hashtags: bool = False
    pretokenized: bool = False
    keep_mentions: bool = False


def clean_text(text: str, config: CleaningConfig) -> str:
    """Return ``text`` normalized by ``config``, as input for the encoder and the lexicon."""
    # The NUL, deleted below, keeps a link's replacement from delimiting a preceding handle.
    text = markup.replace_links(_decode_text(text), "\x00 ")
    if not config.keep_mentions:
        text = markup.replace_mentions(text, " ")
    elif config.pretokenized:
        text = markup.replace_mentions(text, " @user ")
    # This must follow the replacement of links and mentions, which a zero-width space terminates.
    text = _INVISIBLE.sub("", text)
    if config.lowercase:
        text = text.lower()
    if config.drop_hashtags:
        text = markup.UNSPACED_HASHTAG.sub(" ", text)
    if config.pretokenized:
        text = pretokenize(text)
    if config.drop_hashtags:
        hashtag = markup.PRETOKENIZED_HASHTAG if config.pretokenized else markup.HASHTAG
        text = hashtag.sub(" ", text)
    # In Twitter2019, stray whitespace alone predicts the label.
    return " ".join(text.split())


def pretokenize(text: str) -> str:
    """Return ``text`` in Twitter2019's pretokenized format."""
    # Twitter2019 has <num>, and many of its emoji numbers, in sarcastic tweets only. They
    # are collection artifacts that leak the label, and raw user text has neither.
    text = _EMOJI.sub(" emoji ", _APOSTROPHE_VARIANT.sub("'", text.lower()))
    return " ".join(_TWEET_TOKEN.findall(_NUMBER.sub(" 0 ", text)))


def _decode_text(text: str) -> str:
    """Repair C1 control characters and mojibake, and unescape entities that end in ``;``."""
    # ftfy is slow to import and to call, and most texts have no character that it would change.
    if not text.isascii() and _POSSIBLE_MOJIBAKE.search(text):
        from ftfy import fix_encoding

        text = fix_encoding(text)
    if _ENTITY.search(text):
        from ftfy.fixes import unescape_html

        text = unescape_html(text)
    return text
