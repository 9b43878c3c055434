"""The sentiment lexicon, matching it to text, and PPMI edge weights."""

from kgmsa.knowledge.config import KnowledgeConfig
from kgmsa.knowledge.lexicon import Lexicon, attribute_columns, load_lexicon
from kgmsa.knowledge.matching import Exclusions, Matcher
from kgmsa.knowledge.ppmi import ppmi, walk_counts

__all__ = [
    "Exclusions",
    "KnowledgeConfig",
    "Lexicon",
    "Matcher",
    "attribute_columns",
    "load_lexicon",
    "ppmi",
    "walk_counts",
]
