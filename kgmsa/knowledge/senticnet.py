"""The tables of the ``senticnet`` package.

They are Python source, and importing the English one can peak at 2.7 GB, so they are read as text.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from kgmsa.errors import DataError
from kgmsa.knowledge.words import compute_concept_key, join_word_keys
from kgmsa.schema import Language

SENTICNET = "senticnet"

_FILES = {"en": "senticnet6.py", "zh": "babel/senticnet_cn.py"}
# After four dimensions: two moods, a polarity label (English only), a value, related concepts.
_ENTRY = re.compile(
    r"""^senticnet\[.(?P<concept>.+?).\] = \[(?:[^,]*, ){4}(?P<moods>[^,]*, [^,]*), """
    r"""(?:'(?P<label>positive|negative)', )?'?(?P<value>[^,']+)'?, (?P<related>.*)\]""",
    re.M,
)
#: SenticNet 6 gives every emoticon the same entry, positive at 0.9. These have the sign corrected.
_NEGATIVE_EMOTICONS = frozenset({":(", ":((", ":-(", ";(", ":<", ":/", ":-/", ":s", "</3"})
_ESCAPE_SEQUENCE = re.compile(r"""\\([\\'"])""")


class Associations(NamedTuple):
    """A concept's moods, and the keys of its related concepts."""

    moods: tuple[str, ...]
    related: frozenset[str]


def read_source(language: Language) -> str:
    """Return the source code of the table for ``language``."""
    try:
        return files(SENTICNET).joinpath(_FILES[language]).read_text("utf-8")
    except ModuleNotFoundError as error:
        raise DataError(
            "knowledge.lexicon='senticnet' requires the senticnet package: "
            "pip install senticnet==1.6"
        ) from error


def parse_polarities(source_code: str) -> Iterator[tuple[str, str, float]]:
    """Yield the concept, polarity label (empty if absent) and value of each entry."""
    for entry in _ENTRY.finditer(source_code):
        concept = entry["concept"]
        if "\\" in concept:
            concept = _ESCAPE_SEQUENCE.sub(r"\1", concept)
        label = "negative" if concept in _NEGATIVE_EMOTICONS else entry["label"] or ""
        yield concept, label, float(entry["value"])


@cache
def _load_entries(language: Language) -> dict[str, tuple[str, str]]:
    entries = _ENTRY.finditer(read_source(language))
    return {
        compute_concept_key(entry["concept"]): (entry["moods"], entry["related"])
        for entry in entries
    }


@cache
def list_moods(language: Language) -> list[str]:
    """Return the name of every mood."""
    pairs = {pair for pair, _ in _load_entries(language).values()}
    return sorted({mood for pair in pairs for mood in _parse_moods(pair)})


def get_associations(key: str, language: Language) -> Associations:
    """Return the moods and related concepts of ``key``; both are empty without an exact match."""
    quoted_moods, related = _load_entries(language).get(key.lower(), ("", ""))
    related_keys = (compute_concept_key(quoted.strip("'\"")) for quoted in related.split(", "))
    return Associations(_parse_moods(quoted_moods), frozenset(filter(None, related_keys)))


def _parse_moods(quoted: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(join_word_keys, quoted.split(", ")))))
