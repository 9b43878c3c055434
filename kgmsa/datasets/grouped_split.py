"""A deterministic 8:1:1 split that assigns all duplicates of a sample to the same split."""

import hashlib
import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

#: The fraction of samples in each of the validation and test splits.
HELD_OUT_FRACTION = 0.1
# Retweet markers, mentions, links (also truncated) and whitespace. Independent of the text
# cleaner, because a change to cleaning must not move samples between splits.
_IGNORED_PATTERN = re.compile(r"\brt\b|@\w+:?|http\S*|www\.\S+|\s")


def compute_legacy_text_key(text: str) -> str:
    """Return the frozen duplicate key of MVSA-Single's split and of version 0.4's table splits.

    Everything else uses :func:`kgmsa.datasets.duplicates.compute_text_key`.
    """
    content = _IGNORED_PATTERN.sub("", unicodedata.normalize("NFKC", html.unescape(text)).lower())
    # Keep punctuation in a text that has nothing else, or all such texts would be one group.
    return "".join(filter(str.isalnum, content)) or content


def group_duplicates(keys: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Group the ids that share a key, directly or transitively."""
    first_index_by_key: dict[Hashable, int] = {}
    edges = [
        (sample_index, first_index_by_key.setdefault(key, sample_index))
        for sample_index, sample_keys in enumerate(keys.values())
        for key in sample_keys
    ]
    components = find_connected_components(np.array(edges), len(keys))
    groups = defaultdict(list)
    for sample_id, component in zip(keys, components, strict=True):
        groups[component].append(sample_id)
    return list(groups.values())


def find_connected_components(edges: np.ndarray, row_count: int) -> np.ndarray:
    """Return each row's connected component, given pairs of row indices ``[links, 2]``."""
    edge_index = edges.astype(np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(edge_index)), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1]


def assign_splits(groups: list[list[str]], seed: int) -> dict[str, str]:
    """Map each id to a split name, with all ids of a group in the same split.

    Groups are ordered by a hash, not a random generator, so that the result depends neither
    on library versions nor on the order of the corpus's rows.
    """
    held_out_count = round(HELD_OUT_FRACTION * sum(map(len, groups)))
    remaining_capacity = {"test": held_out_count, "valid": held_out_count}
    splits: dict[str, str] = {}
    for group in sorted(groups, key=lambda group: compute_group_sort_key(group, seed)):
        split = next(
            (name for name, capacity in remaining_capacity.items() if len(group) <= capacity),
            "train",
        )
        if split in remaining_capacity:
            remaining_capacity[split] -= len(group)
        splits.update(dict.fromkeys(group, split))
    return splits


def compute_group_sort_key(group: list[str], seed: int) -> bytes:
    """Return a seeded sort key for a group of ids."""
    return hashlib.sha256(f"{seed}:{min(group)}".encode()).digest()
