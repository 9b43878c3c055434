"""Find a lexicon's emoticons, emoji and other concepts with symbols, as they are written."""

import re
from collections import defaultdict
from collections.abc import Iterable

from kgmsa.knowledge.cleaning import pretokenize
from kgmsa.knowledge.words import Word

_SYMBOL = re.compile(r"[^\w\s]|_")
_EMOJI_PRESENTATION_SELECTOR = "\ufe0f"
_CLOSING_BRACKETS = ")]}"
#: Other emoticons are mostly ordinary text once spaced: "d :", "( 2019 ) :", "me : * sighs *".
_UNAMBIGUOUS_WITH_SPACES = re.compile(r">?[:;=]['^-]?[()/\\|\[\]]+|[-^]_[-^]")


class LiteralIndex:
    """An index of literal concepts by their first symbol.

    Args:
        keys: The concept keys of the literals.
        pretokenized: Also match emoticons as pretokenized text spells them, such as ``: )``.
    """

    def __init__(self, keys: Iterable[str], pretokenized: bool = False) -> None:
        self._keys_by_spelling = {
            spelling: key for key in keys for spelling in _list_spellings(key, pretokenized)
        }
        windows = defaultdict(set)
        for spelling in self._keys_by_spelling:
            if symbol := _SYMBOL.search(spelling):
                windows[symbol[0]].add((symbol.start(), len(spelling)))
        # The offset and length of each spelling around a symbol: leftmost, then longest, first.
        self._windows = {symbol: sorted(pairs, reverse=True) for symbol, pairs in windows.items()}

    def get_key(self, spelling: str) -> str | None:
        """Return the key of the literal with ``spelling`` in any letter case, or ``None``."""
        return self._keys_by_spelling.get(spelling.lower())

    def merge_into(self, words: list[Word], text: str) -> list[Word]:
        """Return the ``words`` of ``text`` with its literals, which replace the words they span."""
        literals = self._find_literals(words, text) if self._windows else []
        if not literals:
            return words
        covered = {index for literal in literals for index in range(literal.start, literal.end)}
        uncovered_words = [word for word in words if word.start not in covered]
        return sorted(uncovered_words + literals, key=lambda word: word.start)

    def _find_literals(self, words: list[Word], text: str) -> list[Word]:
        text = text.replace("’", "'")
        literals: list[Word] = []
        word_interior_offsets: set[int] | None = None
        previous_end = 0
        for symbol in _SYMBOL.finditer(text):
            for offset, length in self._windows.get(symbol[0], ()):
                start = symbol.start() - offset
                end = start + length
                if start < previous_end or end > len(text) or not self.get_key(text[start:end]):
                    continue
                if word_interior_offsets is None:
                    word_interior_offsets = {
                        i for word in words for i in range(word.start + 1, word.end)
                    }
                if word_interior_offsets.isdisjoint((start, end)) and not _is_punctuation(
                    text, start, end
                ):
                    literals.append(Word(text[start:end], start, end))
                    previous_end = end
                    break
        return literals


def _list_spellings(key: str, pretokenized: bool) -> list[str]:
    spellings = [key.lower(), key.lower().replace(_EMOJI_PRESENTATION_SELECTOR, "")]
    if pretokenized and _UNAMBIGUOUS_WITH_SPACES.fullmatch(key):
        spellings.append(pretokenize(key))
    return spellings


def _is_punctuation(text: str, start: int, end: int) -> bool:
    """Return whether ``text[start:end]`` is punctuation, as in ``(2019):`` or ``10:3``."""
    previous = text[start - 1 : start]
    return (previous.isalnum() and text[start] in _CLOSING_BRACKETS) or (
        previous.isdigit() and text[end - 1].isdigit()
    )
