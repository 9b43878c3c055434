"""The keys that link the rows of a table: group, file content and text."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from kgmsa.datasets.duplicates import compute_text_key
from kgmsa.datasets.grouped_split import find_connected_components
from kgmsa.datasets.table.columns import FILE_COLUMNS
from kgmsa.utils.io import hash_file

#: A text key of this many UTF-8 bytes is unlikely to occur in two groups by chance.
_LONG_TEXT_BYTES = 30
#: A shorter text merges groups only if the result has at most this fraction of the rows.
_MAX_MERGED_FRACTION = 0.05


@dataclass(frozen=True)
class RowKeys:
    """Each attribute maps row indices to keys. A row has no entry for an empty cell.

    In :meth:`from_table`, a row's ``texts`` include the texts that its context quotes.
    """

    row_count: int
    groups: pd.Series
    files: pd.Series
    texts: pd.Series

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Compute the keys. Row indices count from 0."""
        table = table.reindex(columns=["group", "text", "context", *FILE_COLUMNS], fill_value="")
        # The str dtype from Series.map cannot store a lone surrogate, as in a truncated emoji.
        groups = pd.Series(map(str.casefold, table["group"].tolist()), dtype=object)
        texts = pd.Series(map(compute_text_key, table["text"].tolist()), dtype=object)
        texts = texts[texts != ""]
        if len(context_turn_keys := _find_quoted_texts(table["context"].tolist(), texts)):
            texts = pd.concat([texts, context_turn_keys])
        return cls(len(table), groups[groups != ""], _compute_file_keys(table), texts)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the keys of the rows in ``mask``, indexed from 0 again."""
        indices = np.cumsum(mask) - 1
        selected = (keys[mask[keys.index]] for keys in (self.groups, self.files, self.texts))
        return type(self)(
            int(mask.sum()), *(keys.set_axis(indices[keys.index]) for keys in selected)
        )

    def generate_groupings(self) -> Iterator[np.ndarray]:
        """Yield each row's component index, for successively fewer links between rows.

        The first grouping links rows by every key. Short texts such as "Okay." can merge all groups
        into one component, so later groupings link groups by fewer texts, and the last by no text.
        """
        yield self._link_rows(self.groups, self.files, self.texts)
        if self.groups.empty:
            return
        ungrouped_texts = self.texts[~self.texts.index.isin(self.groups.index)]
        components = self._link_rows(self.groups, self.files, ungrouped_texts)
        links = pd.DataFrame({"text": self.texts, "component": components[self.texts.index]})
        links = links.drop_duplicates()
        components_by_text: dict[str, list[int]] = {}
        for text, component in links[links.duplicated("text", keep=False)].itertuples(index=False):
            components_by_text.setdefault(text, []).append(component)
        if components_by_text:
            yield _merge_components(components, components_by_text, _LONG_TEXT_BYTES)
            yield _merge_components(components, components_by_text, np.inf)
            yield components

    def _link_rows(self, *key_series: pd.Series) -> np.ndarray:
        links = []
        for keys in key_series:
            rows, codes = keys.index.to_numpy(np.int64), keys.factorize()[0]
            first_rows = rows[np.unique(codes, return_index=True)[1]]
            links.append(np.column_stack([rows, first_rows[codes]]))
        return find_connected_components(np.concatenate(links), self.row_count)


def _find_quoted_texts(contexts: list[str], texts: pd.Series) -> pd.Series:
    """Return the keys in ``texts`` that equal a context or one of its turns, by the quoting row.

    A short text of several rows, such as "Okay.", identifies no sample and is omitted.
    """
    compute_key = cache(compute_text_key)  # a turn recurs in the contexts of the following turns
    pairs = [
        (row, compute_key(turn))
        for row, context in enumerate(contexts)
        if context
        for turn in dict.fromkeys([context, *context.splitlines()])
    ]
    text_counts = Counter(texts.tolist() if pairs else ())
    pairs = [
        (row, key)
        for row, key in pairs
        if (count := text_counts[key])
        and (count == 1 or len(key.encode(errors="replace")) >= _LONG_TEXT_BYTES)
    ]
    return pd.Series(
        [key for _, key in pairs], np.array([row for row, _ in pairs], np.int64), object
    )


def _merge_components(
    components: np.ndarray, components_by_text: dict[str, list[int]], long_text_bytes: float
) -> np.ndarray:
    """Merge the components that share a text.

    For a text shorter than ``long_text_bytes``, the merged component must have at most
    ``_MAX_MERGED_FRACTION`` of the rows.
    """
    sizes, max_size = np.bincount(components).tolist(), _MAX_MERGED_FRACTION * len(components)
    lengths = {text: len(text.encode(errors="replace")) for text in components_by_text}
    merged = DisjointSet(range(len(sizes)))
    for text in sorted(components_by_text, key=lambda text: (-lengths[text], text)):
        size = sum(
            sizes[root] for root in {merged[component] for component in components_by_text[text]}
        )
        if lengths[text] >= long_text_bytes or size <= max_size:
            first, *others = components_by_text[text]
            for other in others:
                merged.merge(first, other)
            sizes[merged[first]] = size
    return np.array([merged[component] for component in range(len(sizes))])[components]


def _compute_file_keys(table: pd.DataFrame) -> pd.Series:
    """Return a content-based key for each file and each array in ``table``, by row index."""
    cells = [
        (row, cell)
        for column in FILE_COLUMNS
        for row, cell in enumerate(table[column].tolist())
        if len(cell)
    ]
    sizes = {cell: Path(cell).stat().st_size for _, cell in cells if isinstance(cell, str)}
    size_counts = Counter(sizes.values())
    # A file of a unique size has unique content, and need not be read.
    path_keys = {
        path: hash_file(Path(path)) if size_counts[size] > 1 else size
        for path, size in sizes.items()
    }

    def get_key(cell: str | np.ndarray) -> Hashable:
        if isinstance(cell, str):
            return path_keys[cell]
        # All-zero frames are padding, and mean that the modality is missing.
        return hashlib.sha256(cell.tobytes()).digest() if cell.any() else None

    rows = np.array([row for row, _ in cells], np.int64)
    return pd.Series([get_key(cell) for _, cell in cells], rows, object).dropna()
