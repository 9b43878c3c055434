"""Settings of the knowledge edges."""

from typing import Annotated, Literal

from kgmsa.settings import CommaSeparated, NonNegative, Positive, settings


@settings
class KnowledgeConfig:
    """Settings of the edges from words to polarity and intensity nodes.

    Args:
        lexicon: ``senticnet``; the path of a table with a ``concept`` and a ``value``
            column, or of a VADER, AFINN, NRC-VAD or SenticNet file; or ``module:Class``.
        exclude_stop_words: Never match function words.
        exclude_identity_terms: Never match terms for groups of people, some of which
            have a polarity in SenticNet.
        exclusions: A file of further words or phrases not to match, one per line.
        stem: Match an English word by its stem when the lexicon lacks its exact form and
            all entries with that stem share one polarity.
        walk_length: Steps of the random walk whose expected counts give the PPMI.
        smoothing: Pseudo-counts that shrink each word's PMI toward zero, which prevents
            spuriously large weights for rare words.
        threshold: The PPMI that an edge must exceed.
        floor: The minimum weight of the edges from a word to its attributes in the lexicon.
        scale: The lexicon's most negative and most positive possible value, as in ``0,1``; the
            midpoint is neutral. By default ``-4,4`` for VADER, ``-5,5`` for AFINN, else ``-1,1``.
            Required for a lexicon without a negative value.
    """

    lexicon: str = "senticnet"
    exclude_stop_words: bool = True
    exclude_identity_terms: bool = True
    exclusions: str | None = None
    stem: bool = True
    walk_length: Literal[1, 3] = 1
    smoothing: NonNegative = 20.0
    threshold: NonNegative = 0.1
    floor: Positive = 0.15
    scale: Annotated[tuple[float, float] | None, CommaSeparated] = None

    def __post_init__(self) -> None:
        if self.scale and self.scale[0] >= self.scale[1]:
            raise ValueError(f"knowledge.scale must be LOW,HIGH with LOW < HIGH, not {self.scale}")
