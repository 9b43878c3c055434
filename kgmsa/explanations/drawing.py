"""The geometry of graph drawings, and the layout of an explanation's knowledge graph."""

from dataclasses import dataclass
from typing import Any, Self
from unicodedata import east_asian_width

import numpy as np
import pandas as pd

from kgmsa.schema import POLARITY, WORD

_MAX_WORDS, _MAX_LABEL_WIDTH = 16, 18
#: In pixels: the column headings, one edge endpoint (port) on a word, and a row's padding.
_HEADER_HEIGHT, _PORT_HEIGHT, _ROW_PADDING = 26, 14, 20


@dataclass(frozen=True)
class GraphDrawing:
    """The layout of a column of words, with attribute nodes on ``side`` -1 (left) or 1 (right).

    Args:
        links: One row for each linked word and attribute. ``won`` is the fraction of channels in
            which the word-to-attribute edge is the argmax of max aggregation, and
            ``won_reverse`` the same for the reverse edge. ``is_max`` and
            ``is_max_reverse`` mark the edge with the largest such value at each target node.
        height: The height of the drawing, in pixels.
        omitted_word_count: The number of linked words beyond ``_MAX_WORDS``.
    """

    links: pd.DataFrame
    height: int
    omitted_word_count: int

    @classmethod
    def from_edges(cls, edges: pd.DataFrame, words: pd.DataFrame) -> Self | None:
        """Lay out the result of ``get_knowledge_edges``; return ``None`` if no word is linked."""
        links = _pair_edge_directions(edges)
        if links.empty:
            return None
        links["attribution"] = words["attribution"].abs().to_numpy()[links["source"]]
        ranked_links = links.sort_values(["is_max", "attribution"], ascending=False)
        ranked_words = ranked_links["source"].unique()
        links = links[links["source"].isin(ranked_words[:_MAX_WORDS])].copy()

        links["side"] = np.where(links["target_type"] == POLARITY, -1, 1)
        links["node"] = links.groupby(["target_type", "target"]).ngroup()
        links["width"] = compute_edge_widths(links["weight"].to_numpy(float))
        links = _assign_word_positions(links)
        nodes_by_side = links.groupby("side")["node"]
        min_height = (_PORT_HEIGHT + _ROW_PADDING) * nodes_by_side.nunique().max()
        height = int(max(min_height, links["row_end"].max()))
        links["node_y"] = nodes_by_side.transform(
            lambda nodes: _distribute_vertically(nodes, height)
        )
        return cls(links, _HEADER_HEIGHT + height, len(ranked_words) - links["source"].nunique())


def distribute_evenly(indices: Any, count: int, extent: float) -> Any:
    """Divide ``extent`` into ``count`` equal intervals, and return the centers of ``indices``."""
    return (indices + 0.5) * extent / max(count, 1)


def compute_edge_widths(weights: np.ndarray) -> np.ndarray:
    """Return line widths in pixels that increase with ``abs(weights)``; 1 for a NaN weight."""
    magnitudes = np.abs(weights)
    return np.nan_to_num(0.7 + 4 * magnitudes / np.nanmax(magnitudes, initial=1), nan=1)


def truncate_label(text: str) -> str:
    """Fit ``text`` into a node's box, counting a wide character, as in Chinese, as two."""
    characters = text[: _MAX_LABEL_WIDTH + 1]
    widths = np.cumsum([1 + (east_asian_width(character) in "WF") for character in characters])
    if (widths <= _MAX_LABEL_WIDTH).all():
        return text
    return f"{text[: np.count_nonzero(widths < _MAX_LABEL_WIDTH)]}…"


def _assign_word_positions(links: pd.DataFrame) -> pd.DataFrame:
    """Assign y coordinates to words, and a port to each edge so that its label has no overlap."""
    nodes_by_word_side = links.groupby(["source", "side"])["node"]
    port_counts = nodes_by_word_side.transform("size")
    word_heights = port_counts.groupby(links["source"]).max() * _PORT_HEIGHT + _ROW_PADDING
    row_height = links["source"].map(word_heights)
    row_end = links["source"].map(word_heights.cumsum())
    word_y = _HEADER_HEIGHT + row_end - row_height / 2
    port_numbers = nodes_by_word_side.rank(method="first")
    port_y = word_y + (port_numbers - (port_counts + 1) / 2) * _PORT_HEIGHT
    return links.assign(row_height=row_height, row_end=row_end, word_y=word_y, port_y=port_y)


def _pair_edge_directions(edges: pd.DataFrame) -> pd.DataFrame:
    fractions_by_target = edges.groupby(["target_type", "target"])["won"]
    edges = edges.assign(is_max=fractions_by_target.rank(method="first", ascending=False) == 1)
    forward_edges = edges[(edges["source_type"] == WORD) & (edges["target_type"] != WORD)]
    reverse_edges = edges.loc[edges["target_type"] == WORD].rename(
        columns={
            "source": "target",
            "target": "source",
            "source_type": "target_type",
            "target_type": "source_type",
        }
    )
    key_columns = ["source", "target_type", "target"]
    reverse_edges = reverse_edges[[*key_columns, "won", "is_max"]]
    links = forward_edges.merge(reverse_edges, "left", key_columns, suffixes=("", "_reverse"))
    links = links.assign(is_max_reverse=links["is_max_reverse"].eq(True))
    return links.sort_values("source", kind="stable")


def _distribute_vertically(nodes: pd.Series, height: int) -> pd.Series:
    centers = distribute_evenly(nodes.rank(method="dense") - 1, nodes.nunique(), height)
    return (_HEADER_HEIGHT + centers).round(1)
