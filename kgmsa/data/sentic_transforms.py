"""Transforms that add SenticNet's moods and relations. They require the ``senticnet`` package."""

from itertools import permutations

import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import BaseTransform

from kgmsa.knowledge import senticnet
from kgmsa.knowledge.words import compute_concept_key
from kgmsa.schema import WORD, Language

MOOD = "mood"


def _get_matched_keys(graph: HeteroData) -> dict[int, str]:
    """Return the concept key of each word of the utterance that is in the lexicon, by index."""
    nodes = graph[WORD]
    is_match = nodes.in_lexicon & (nodes.get("segment", 0) == 0)
    words = zip(nodes.span.tolist(), is_match.tolist(), strict=True)
    return {
        word_index: compute_concept_key(graph.text[start:end])
        for word_index, ((start, end), in_lexicon) in enumerate(words)
        if in_lexicon
    }


def _to_edge_index(pairs: list[tuple[int, int]]) -> torch.Tensor:
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).T.contiguous()


class SenticMoods(BaseTransform):
    """Adds a ``mood`` node for each SenticNet mood of the utterance, with bidirectional edges.

    Args:
        language: The language of the SenticNet table, ``en`` or ``zh``.
    """

    def __init__(self, language: Language = "en") -> None:
        self.language = language
        #: The name of each node ``id``, by added node type.
        self.node_names = {MOOD: senticnet.list_moods(language)}

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` with ``mood`` nodes and their ``evokes`` and ``evoked_by`` edges.

        :meta private:
        """
        word_mood_pairs = [
            (word_index, self.node_names[MOOD].index(mood))
            for word_index, key in _get_matched_keys(data).items()
            for mood in senticnet.get_associations(key, self.language).moods
        ]
        word_indices, mood_ids = _to_edge_index(word_mood_pairs)
        ids, mood_indices = mood_ids.unique(return_inverse=True)
        data[MOOD].update({"id": ids, "num_nodes": len(ids)})
        data[WORD, "evokes", MOOD].edge_index = torch.stack([word_indices, mood_indices])
        data[MOOD, "evoked_by", WORD].edge_index = torch.stack([mood_indices, word_indices])
        return data


class RelatedWords(BaseTransform):
    """Connects two words if SenticNet relates one to the other, or both to a third concept.

    Args:
        language: The language of the SenticNet table, ``en`` or ``zh``.
    """

    def __init__(self, language: Language = "en") -> None:
        self.language = language

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` with ``related_to`` edges between its words.

        :meta private:
        """
        concepts = {
            word_index: senticnet.get_associations(key, self.language).related | {key}
            for word_index, key in _get_matched_keys(data).items()
        }
        pairs = [(i, j) for i, j in permutations(concepts, 2) if concepts[i] & concepts[j]]
        data[WORD, "related_to", WORD].edge_index = _to_edge_index(pairs)
        return data
