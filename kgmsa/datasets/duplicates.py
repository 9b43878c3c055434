"""The key that defines duplicate texts, for a table's split and for ``evaluate``.

Runs store hashes of this key, so it is part of the run format: changing it requires a new format
version. For that reason it does not call the text cleaner, which may change in any release.
"""

import html
import re
import unicodedata

_HTML_ENTITY = re.compile(r"&#?\w+;")
# Links and most handles are ASCII: in scripts without spaces, the text follows them directly.
_IGNORED = re.compile(
    r"""
    (?=[hwpr@<\ufe00-\ufe0f]) (?:                       # the first character, for speed
      (?:https?://|(?<![a-z0-9])www\.) [a-z0-9_.:-]* (?:[/?\#][!-~]*)?
    | (?<![a-z0-9]) https?:?/? (?=…|$)                  # a link that was truncated
    | (?:\brt\s+)? (?<![a-z0-9_]) @ (?:\w{1,15}(?=[:：]) | [a-z0-9_à-ɏ]+ | \w{1,8}(?=\s))
    | pic\.twitter\.com/[a-z0-9]*                       # exports omit its scheme
    | <url> | <user>
    | [\ufe00-\ufe0f]                                   # emoji variation selectors
    )""",
    re.VERBOSE,
)


class _WordCharacterTable(dict[int, int | None]):
    """A ``str.translate`` table that keeps letters, digits and marks, such as vowel signs."""

    def __missing__(self, code: int) -> int | None:
        return self.setdefault(code, code if unicodedata.category(chr(code))[0] in "LMN" else None)


_WORD_CHARACTERS = _WordCharacterTable()


def compute_text_key(text: str) -> str:
    """Return ``text`` without case, whitespace, punctuation, links and mentions.

    Texts with equal, non-empty keys are duplicates.
    """
    text = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    content = unicodedata.normalize("NFKC", _IGNORED.sub("", text.lower())).casefold()
    # Keep symbols in a text that has only symbols, or all such texts would be duplicates.
    return content.translate(_WORD_CHARACTERS) or "".join(content.split())
