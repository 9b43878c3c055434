"""Build word nodes from raw text, and their weighted edges to polarity and intensity nodes."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

from kgmsa.data.ragged import Ragged, load_array
from kgmsa.errors import DataError
from kgmsa.knowledge import (
    Exclusions,
    KnowledgeConfig,
    Lexicon,
    Matcher,
    attribute_columns,
    load_lexicon,
    ppmi,
    walk_counts,
)
from kgmsa.knowledge.cleaning import CleaningConfig, clean_text
from kgmsa.knowledge.negation import find_negated_words
from kgmsa.knowledge.senticnet import SENTICNET
from kgmsa.schema import ATTRIBUTE_NAMES, ATTRIBUTE_OFFSETS, NUM_ATTRIBUTES, WORD, Language
from kgmsa.settings import as_dict, parse_settings
from kgmsa.utils.io import compute_fingerprint, read_json, save_array, write_json

CLEAN_TEXT = "text"
#: The word column that only a linker with ``polarity_scale`` builds.
SIGNED_VALUE = "signed_value"
#: Increment when the same settings produce different cleaned text, words or matches. Stores then
#: rebuild their views.
TEXT_VERSION = 2
#: The defaults of settings that were added after stores were released, by section.
_ADDED_DEFAULTS: dict[str, dict[str, Any]] = {
    "cleaning": {"keep_mentions": False},
    "knowledge": {"scale": None},
}
#: Indexing SenticNet takes seconds, and each fold and training subset has its own linker. The two
#: entries are a lexicon and its shuffled control.
_get_shared_matcher = lru_cache(maxsize=2)(Matcher)


def omit_added_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop added settings at their defaults, so that hashes and comparisons stay valid."""
    return settings | {
        section: dict(item for item in settings[section].items() if item not in defaults.items())
        for section, defaults in _ADDED_DEFAULTS.items()
    }


def get_edge_table_name(node_type: str) -> str:
    """Return the name of the table of edges whose target is ``node_type``."""
    return f"{node_type}_edges"


#: The columns of each table that :meth:`WordLinker.build_word_tables` returns. Edge endpoints are
#: indices relative to the sample's first node.
WORD_TABLES = {
    CLEAN_TEXT: ["utf8"],
    WORD: ["id", "span", "in_lexicon"],
    **{node_type: ["id"] for node_type in ATTRIBUTE_NAMES},
    **{
        get_edge_table_name(node_type): ["source", "target", "weight"]
        for node_type in ATTRIBUTE_NAMES
    },
}


@dataclass(frozen=True)
class WordMatches:
    """Cleaned texts and their words, before the vocabulary and PPMI are applied."""

    texts: list[str]
    keys: list[str]
    #: Each word's ``span``, its lexicon ``value`` or NaN, and optionally its ``signed_value``.
    word_features: Ragged

    def get_lexicon_mask(self) -> np.ndarray:
        """Return a mask ``[words, attributes]`` of each word's attributes in the lexicon."""
        values = self.word_features.columns["value"]
        matched_indices = np.flatnonzero(~np.isnan(values))
        lexicon_mask = np.zeros((len(values), NUM_ATTRIBUTES), bool)
        lexicon_mask[matched_indices[:, None], attribute_columns(values[matched_indices])] = True
        return lexicon_mask

    def count_by_sample(self, mask: np.ndarray) -> np.ndarray:
        """Sum ``mask``, ``[words, attributes]``, by sample to ``[samples, attributes]``."""
        word_indices, columns = np.nonzero(mask)
        counts = np.zeros((len(self.texts), NUM_ATTRIBUTES))
        np.add.at(counts, (self.word_features.get_sample_indices()[word_indices], columns), 1)
        return counts


@dataclass(frozen=True)
class WordLinker:
    """Cleans text, splits it into words, and links them to attributes by their training PPMI.

    Args:
        language: The language of the texts.
        cleaning: The text cleaning settings.
        knowledge: The lexicon and PPMI settings.
        exclusions: The keys that never match.
        lexicon: The lexicon. SenticNet's ``values`` are empty, and are loaded lazily for matching.
        vocabulary: The training words. A word's ``id`` is its index plus 1, or 0 if unknown.
        ppmi: The PPMI by word ``id`` and attribute, ``[len(vocabulary) + 1, attributes]``.
        shuffle_seed: If set, the seed of a permutation of the lexicon's values.
        polarity_scale: If set, word nodes have ``signed_value``: this factor times the lexicon's
            value, or 0 without one. The sign is reversed in the scope of a negator.
    """

    language: Language
    cleaning: CleaningConfig
    knowledge: KnowledgeConfig
    exclusions: Exclusions
    lexicon: Lexicon
    vocabulary: tuple[str, ...] = ()
    ppmi: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((1, NUM_ATTRIBUTES)))
    shuffle_seed: int | None = None
    polarity_scale: float | None = None

    @classmethod
    def create_unfitted(
        cls, language: Language, cleaning: CleaningConfig, knowledge: KnowledgeConfig
    ) -> Self:
        """Create an unfitted linker with the lexicon and exclusions that ``knowledge`` sets."""
        lexicon = load_lexicon(knowledge.lexicon, language, knowledge.scale)
        if knowledge.lexicon == SENTICNET:
            lexicon = dataclasses.replace(lexicon, values={})
        return cls(language, cleaning, knowledge, Exclusions.from_config(knowledge), lexicon)

    @property
    def settings_fingerprint(self) -> str:
        """A hash of all inputs to :meth:`fit` except the training texts."""
        return self.compute_settings_fingerprint(TEXT_VERSION)

    def compute_settings_fingerprint(self, text_version: int) -> str:
        """Return the :attr:`settings_fingerprint` for ``text_version``."""
        fingerprints = self._fingerprints_by_version
        if text_version not in fingerprints:
            version = [text_version] if text_version > 1 else []
            fingerprints[text_version] = compute_fingerprint(
                self._get_settings(), self.lexicon.hash, *version
            )
        return fingerprints[text_version]

    def extend_columns(self, columns: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Return ``columns``, by table name, with this linker's optional word columns."""
        optional_columns = [SIGNED_VALUE] if self.polarity_scale else []
        return {**columns, WORD: [*columns[WORD], *optional_columns]}

    def has_same_fitted_state(self, other: "WordLinker") -> bool:
        """Return whether ``other`` has the same vocabulary and PPMI."""
        return self.vocabulary == other.vocabulary and np.array_equal(self.ppmi, other.ppmi)

    @cached_property
    def matcher(self) -> Matcher:
        """The matcher for the lexicon's words and phrases."""
        lexicon = self.lexicon if self.lexicon.values else load_lexicon(SENTICNET, self.language)
        if lexicon.hash != self.lexicon.hash:
            raise DataError(
                f"the installed SenticNet has the hash {lexicon.hash[:12]}, but training used "
                f"{self.lexicon.hash[:12]}; install senticnet==1.6"
            )
        stem = self.knowledge.stem and self.language == "en"
        return _get_shared_matcher(
            lexicon, self.exclusions, stem, self.shuffle_seed, self.cleaning.pretokenized
        )

    def match_words(self, texts: Sequence[str]) -> WordMatches:
        """Clean the texts and match their words."""
        cleaned = [clean_text(text, self.cleaning) for text in texts]
        words_by_text = [self.matcher.words(text) for text in cleaned]
        words = [word for text_words in words_by_text for word in text_words]
        values = np.array([self.matcher.value(word.key) for word in words], np.float64)
        spans = np.array([word[1:] for word in words], np.int32).reshape(-1, 2)
        columns: dict[str, np.ndarray] = {"span": spans, "value": values}
        if self.polarity_scale:
            is_negated = list(chain.from_iterable(map(find_negated_words, cleaned, words_by_text)))
            signed_values = self.polarity_scale * np.where(is_negated, -values, values)
            columns[SIGNED_VALUE] = np.nan_to_num(signed_values).astype(np.float32)
        word_features = Ragged.from_sizes(map(len, words_by_text), **columns)
        return WordMatches(cleaned, [word.key for word in words], word_features)

    def fit(self, matches: WordMatches, training_rows: np.ndarray) -> Self:
        """Return a linker whose vocabulary and PPMI are fitted on ``training_rows`` only."""
        sample_indices = matches.word_features.get_sample_indices()
        word_indices = np.flatnonzero(np.isin(sample_indices, training_rows))
        vocabulary = tuple(sorted({matches.keys[index] for index in word_indices}))
        fitted = dataclasses.replace(self, vocabulary=vocabulary)
        ids = fitted._get_word_ids(matches)[word_indices]
        shape = len(vocabulary) + 1, len(matches.texts)
        occurrences = sparse.csr_array(
            (np.ones(len(word_indices)), (ids, sample_indices[word_indices])), shape
        )
        counts = occurrences @ matches.count_by_sample(matches.get_lexicon_mask())
        ppmi_matrix = ppmi(
            walk_counts(counts, self.knowledge.walk_length), self.knowledge.smoothing
        )
        return dataclasses.replace(fitted, ppmi=ppmi_matrix.astype(np.float32))

    def build_word_tables(self, matches: WordMatches) -> dict[str, Ragged]:
        """Build the tables in ``WORD_TABLES``."""
        ids, lexicon_mask = self._get_word_ids(matches), matches.get_lexicon_mask()
        weights = self.ppmi[ids].astype(np.float32)
        weights[weights <= self.knowledge.threshold] = 0
        weights[lexicon_mask] = np.maximum(weights[lexicon_mask], self.knowledge.floor)
        attribute_node_mask = matches.count_by_sample(weights > 0) > 0

        offsets, sample_indices = (
            matches.word_features.offsets,
            matches.word_features.get_sample_indices(),
        )
        columns = {
            "id": ids,
            "span": matches.word_features.columns["span"],
            "in_lexicon": lexicon_mask.sum(axis=1) > 0,
        }
        if self.polarity_scale:
            columns[SIGNED_VALUE] = matches.word_features.columns[SIGNED_VALUE]
        tables = {CLEAN_TEXT: Ragged.from_strings(matches.texts), WORD: Ragged(offsets, columns)}
        for node_type, names in ATTRIBUTE_NAMES.items():
            type_columns = slice(
                ATTRIBUTE_OFFSETS[node_type], ATTRIBUTE_OFFSETS[node_type] + len(names)
            )
            node_mask = attribute_node_mask[:, type_columns]
            word_indices, attribute_indices = np.nonzero(weights[:, type_columns])
            tables[node_type] = Ragged.from_sizes(
                node_mask.sum(axis=1), id=np.nonzero(node_mask)[1]
            )
            tables[get_edge_table_name(node_type)] = Ragged.from_sizes(
                np.bincount(sample_indices[word_indices], minlength=len(node_mask)),
                source=(word_indices - offsets[sample_indices[word_indices]]).astype(np.int32),
                target=(node_mask.cumsum(axis=1, dtype=np.int32) - 1)[
                    sample_indices[word_indices], attribute_indices
                ],
                weight=weights[:, type_columns][word_indices, attribute_indices],
            )
        return tables

    def save(self, directory: Path) -> None:
        """Write ``linker.json`` and ``ppmi.npy``."""
        fitted_state = {"lexicon": as_dict(self.lexicon), "vocabulary": self.vocabulary}
        write_json(directory / "linker.json", self._get_settings() | fitted_state)
        save_array(directory / "ppmi.npy", self.ppmi)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the files that :meth:`save` wrote."""
        state = read_json(directory / "linker.json")
        return cls(
            state["language"],
            parse_settings(CleaningConfig, state["cleaning"]),
            parse_settings(KnowledgeConfig, state["knowledge"]),
            parse_settings(Exclusions, state["exclusions"]),
            Lexicon(**state["lexicon"]),
            tuple(state["vocabulary"]),
            np.array(load_array(directory / "ppmi.npy")),
            state.get("shuffle_seed"),
            state.get("polarity_scale"),
        )

    def _get_settings(self) -> dict[str, Any]:
        sections = "cleaning", "knowledge", "exclusions"
        config = {"language": self.language} | {
            key: as_dict(getattr(self, key)) for key in sections
        }
        config = omit_added_defaults(config)
        # View names hash these settings, so an unconditional new key would invalidate old views.
        optional = {"shuffle_seed": self.shuffle_seed, "polarity_scale": self.polarity_scale}
        return config | {key: value for key, value in optional.items() if value is not None}

    @cached_property
    def _fingerprints_by_version(self) -> dict[int, str]:
        """The fingerprints computed so far. A store requests them for every view path."""
        return {}

    @cached_property
    def _ids_by_key(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.vocabulary, 1)}

    def _get_word_ids(self, matches: WordMatches) -> np.ndarray:
        return np.array([self._ids_by_key.get(key, 0) for key in matches.keys], np.int32)
