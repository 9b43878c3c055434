"""A Matplotlib drawing of any sample graph, with the node types in columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch
from matplotlib.path import Path
from torch_geometric.data import Batch, HeteroData

from kgmsa.errors import ConfigError
from kgmsa.explanations.drawing import compute_edge_widths, distribute_evenly, truncate_label
from kgmsa.explanations.figures import BLUE, GREY, ORANGE, NotebookFigure, apply_style
from kgmsa.schema import (
    ATTRIBUTE_NAMES,
    AUDIO,
    SEGMENTS,
    TOKEN,
    TOKEN_TO_WORD,
    VISION,
    WORD,
    EdgeType,
)

_MAX_BOXES_PER_TYPE, _MAX_CURVES_PER_TYPE, _MAX_LEGEND_TYPES = 12, 150, 3
#: A relation with more curves is drawn more transparently.
_OPAQUE_CURVE_COUNT = 80
#: In inches, which are also the data coordinates.
_ROW_HEIGHT, _BOX_HEIGHT, _COLUMN_GAP, _LEGEND_ROW_HEIGHT = 0.27, 0.19, 0.75, 0.2
_NAME_WIDTH, _INDEX_WIDTH = 1.3, 0.85
#: Any other node type is in the last column if its nodes have names, and otherwise in the first.
_COLUMN_INDICES = {VISION: 1, AUDIO: 2, TOKEN: 3, WORD: 4}
_COLORS = BLUE, ORANGE, "#3f9b7a", "#8d6bb8", "#c4475b", "#a08a1e"
#: The fill color of a box, by ``segment``.
_SEGMENT_COLORS = "#f5f7f9", "#dcefe4", "#fbeccb"
_CHINESE_FONTS = "PingFang SC", "Microsoft YaHei", "Noto Sans CJK SC", "Noto Sans CJK JP", "SimHei"


@dataclass
class _NodeGroup:
    """The boxes of one node type. ``box_indices`` maps each node to its box, or to -1."""

    title: str
    labels: list[str]
    box_indices: np.ndarray
    width: float
    segments: list[int]
    x: float = 0.0
    y: np.ndarray = field(default_factory=lambda: np.zeros(0))


@apply_style
def draw_graph(
    graph: HeteroData,
    *,
    first_word: int = 0,
    max_words: int = 24,
    node_names: Mapping[str, Sequence[str]] | None = None,
) -> Figure:
    """Draw a sample's graph, including the node and edge types that a transform added.

    Consecutive tokens or frames share a box if there are many. Edges have one color per relation,
    and a width that increases with ``edge_weight``; the legend gives their directions. Of an edge
    type with more than 150 curves, an evenly spaced subset is drawn. The nodes of a target and
    of a context have their own fill colors.

    Args:
        graph: One graph, such as ``store.dataset("train")[0]``.
        first_word: The index of the first word to draw.
        max_words: The maximum number of words to draw, with their tokens.
        node_names: The name of each ``id``, by node type, such as ``SenticMoods().node_names``.

    Returns:
        A figure that a notebook displays, and that ``savefig`` writes to a file.

    Example:
        >>> draw_graph(Store("datasets/demo/processed").dataset("train")[0]).savefig("graph.png")
    """
    _check_single_graph(graph)
    word_count = graph[WORD].num_nodes
    if max_words < 1 or not 0 <= first_word < max(word_count, 1):
        raise ConfigError(
            f"expected max_words >= 1 and 0 <= first_word < {max(word_count, 1)}, "
            f"got max_words={max_words} and first_word={first_word}"
        )
    word_indices = np.arange(first_word, min(first_word + max_words, word_count))
    names = {**ATTRIBUTE_NAMES, **(node_names or {})}
    groups = {
        node_type: _group_nodes(graph, node_type, word_indices, names)
        for node_type in graph.node_types
    }
    width, height = _assign_positions(groups)
    relations = defaultdict(list)
    for edge_type in graph.edge_types:
        if "edge_index" in graph[edge_type] and graph[edge_type].num_edges:
            relations[edge_type[1]].append(edge_type)

    segments = sorted({segment for group in groups.values() for segment in group.segments} - {0})
    total_height = height + _LEGEND_ROW_HEIGHT * (len(relations) + len(segments) + 1)
    figure = NotebookFigure((width, total_height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(total_height, 0))
    axes.set_axis_off()
    handles: list[Artist] = [
        Patch(facecolor=_SEGMENT_COLORS[index], edgecolor=GREY, label=SEGMENTS[index])
        for index in segments
    ]
    drawn_curves = set[tuple[float, ...]]()
    colors = cycle(_COLORS)
    for relation, edge_types in relations.items():
        color = GREY if relation == TOKEN_TO_WORD[1] else next(colors)
        collections = [
            curves
            for edge_type in edge_types
            if (curves := _build_curves(graph, edge_type, groups, drawn_curves)) is not None
        ]
        curve_count = sum(len(curves.get_paths()) for curves in collections)
        opacity = float(np.clip(_OPAQUE_CURVE_COUNT / max(curve_count, 1), 0.15, 0.85))
        for curves in collections:
            curves.set(edgecolor=color, alpha=opacity, transform=axes.transData)
            axes.add_collection(curves, autolim=False)
        label = _describe_relation(graph, edge_types)
        if not collections:
            color, label = "none", f"{label}, drawn as their reverse"
        handles.append(Line2D([], [], color=color, label=label))
    _draw_nodes(axes, groups)
    if handles:
        axes.legend(handles=handles, loc="lower left", fontsize=8)
    return figure


def _check_single_graph(graph: object) -> None:
    if isinstance(graph, Batch):
        actual = "a batch"
    elif not isinstance(graph, HeteroData):
        actual = f"an object of type {type(graph).__name__}"
    elif not isinstance(getattr(graph, "text", None), str):
        actual = "a HeteroData whose text attribute is missing or not a string"
    else:
        return
    raise ConfigError(f"graph must be one sample's graph, such as dataset[0]; got {actual}")


def _group_nodes(
    graph: HeteroData, node_type: str, word_indices: np.ndarray, names: Mapping[str, Sequence[str]]
) -> _NodeGroup:
    storage = graph[node_type]
    node_count = storage.num_nodes or 0
    nodes, labels = np.arange(node_count), None
    if node_type == WORD:
        nodes = word_indices
        labels = [graph.text[start:end] for start, end in storage.span[word_indices].tolist()]
    elif node_type in names and "id" in storage:
        nodes = nodes[: 2 * _MAX_BOXES_PER_TYPE]
        labels = [names[node_type][name_index] for name_index in storage.id[nodes].tolist()]
    elif node_type == TOKEN and len(word_indices) < graph[WORD].num_nodes:
        tokens, token_words = graph[TOKEN_TO_WORD].edge_index.cpu().numpy()
        nodes = np.unique(tokens[np.isin(token_words, word_indices)])

    max_boxes = max(_MAX_BOXES_PER_TYPE, 2 * len(word_indices) if node_type == TOKEN else 0)
    box_count = len(nodes) if labels is not None else min(len(nodes), max_boxes)
    boxes = np.array_split(nodes, box_count) if box_count else []
    node_segments = (
        storage.segment.cpu().numpy() if "segment" in storage else np.zeros(node_count, int)
    )
    boxes = [
        box[node_segments[box] == index] for box in boxes for index in np.unique(node_segments[box])
    ]
    segments = [int(node_segments[box[0]]) for box in boxes]
    box_indices = np.full(node_count, -1)
    for box_index, box in enumerate(boxes):
        box_indices[box] = box_index
    count_prefix = f"{len(nodes):,} of " if len(nodes) < node_count else ""
    title = f"{truncate_label(node_type)} ({count_prefix}{node_count:,})"
    if labels is not None:
        return _NodeGroup(
            title, list(map(truncate_label, labels)), box_indices, _NAME_WIDTH, segments
        )
    ranges = [f"{box[0]}–{box[-1]}" if len(box) > 1 else str(box[0]) for box in boxes]
    return _NodeGroup(title, ranges, box_indices, _INDEX_WIDTH, segments)


def _assign_positions(groups: Mapping[str, _NodeGroup]) -> tuple[float, float]:
    """Set each group's coordinates, and return the width and height of the drawing."""
    columns = defaultdict(list)
    for node_type, group in groups.items():
        default_index = len(_COLUMN_INDICES) + 1 if group.width == _NAME_WIDTH else 0
        columns[_COLUMN_INDICES.get(node_type, default_index)].append(group)
    row_counts = {
        index: sum(len(group.labels) + 1 for group in column) for index, column in columns.items()
    }
    height, left = _ROW_HEIGHT * max(row_counts.values()), _COLUMN_GAP / 2
    for index, column in sorted(columns.items()):
        width, top = max(group.width for group in column), _ROW_HEIGHT / 2
        spare_height = (height - _ROW_HEIGHT * row_counts[index]) / len(column)
        for group in column:
            box_count = len(group.labels)
            extent = _ROW_HEIGHT * box_count + spare_height
            group.x = left + width / 2
            # The first coordinate is the title's.
            centers = distribute_evenly(np.arange(box_count), box_count, extent) + _ROW_HEIGHT + top
            group.y = np.append(centers[0] - _ROW_HEIGHT if box_count else top + 0.1, centers)
            top += extent + _ROW_HEIGHT
        left += width + _COLUMN_GAP * (2 if index == _COLUMN_INDICES[WORD] else 1)
    return left, height + _ROW_HEIGHT / 2


def _build_curves(
    graph: HeteroData,
    edge_type: EdgeType,
    groups: Mapping[str, _NodeGroup],
    drawn_curves: set[tuple[float, ...]],
) -> PathCollection | None:
    """Return the curves of ``edge_type``, and add their endpoints to ``drawn_curves``.

    Return ``None`` instead if the source and target node types differ, and every curve is the
    reverse of one in ``drawn_curves``.
    """
    storage, source, target = graph[edge_type], groups[edge_type[0]], groups[edge_type[2]]
    sources, targets = storage.edge_index.cpu().numpy()
    sources, targets = source.box_indices[sources], target.box_indices[targets]
    visible = np.flatnonzero((sources >= 0) & (targets >= 0))
    pair_ids = sources[visible] * len(target.labels) + targets[visible]
    edges = visible[np.unique(pair_ids, return_index=True)[1]]
    if len(edges) > _MAX_CURVES_PER_TYPE:
        edges = edges[np.linspace(0, len(edges) - 1, _MAX_CURVES_PER_TYPE).astype(int)]
    endpoints = [
        (source.x, source.y[1 + sources[edge]], target.x, target.y[1 + targets[edge]])
        for edge in edges
    ]
    reversed_curves = {(*curve[2:], *curve[:2]) for curve in endpoints}
    if endpoints and source is not target and reversed_curves <= drawn_curves:
        return None
    drawn_curves.update(endpoints)
    weights = np.full(len(edges), np.nan)
    if "edge_weight" in storage:
        weights = storage.edge_weight.detach().cpu().numpy()[edges]
    return PathCollection(
        [_build_curve(*curve, source.width, target.width) for curve in endpoints],
        facecolors="none",
        linewidths=0.7 * compute_edge_widths(weights),
        label=" ".join(edge_type),
    )


def _build_curve(
    x0: float, y0: float, x1: float, y1: float, source_width: float, target_width: float
) -> Path:
    """Return a Bézier curve between two columns, or an arc to the left of one column."""
    if x0 == x1:
        x0, x1 = x0 - source_width / 2, x1 - target_width / 2
        control_x = min(x0, x1) - min(0.12 + abs(y1 - y0) / 3, _COLUMN_GAP * 0.6)
        if y0 == y1:
            y0, y1 = y0 - _BOX_HEIGHT / 4, y1 + _BOX_HEIGHT / 4
    else:
        direction = np.sign(x1 - x0)
        x0, x1 = x0 + direction * source_width / 2, x1 - direction * target_width / 2
        control_x = (x0 + x1) / 2
    vertices = [(x0, y0), (control_x, y0), (control_x, y1), (x1, y1)]
    return Path(vertices, [Path.MOVETO, *[Path.CURVE4] * 3])


def _draw_nodes(axes: Axes, groups: Mapping[str, _NodeGroup]) -> None:
    # Matplotlib logs a warning for each listed font that is not installed.
    installed_fonts = font_manager.get_font_names()
    fonts = ["sans-serif", *(name for name in _CHINESE_FONTS if name in installed_fonts)]
    title_box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for group in groups.values():
        x, (title_y, *centers) = group.x, group.y
        axes.text(x, title_y, group.title, ha="center", va="center", weight="bold", bbox=title_box)
        for y, label, segment in zip(centers, group.labels, group.segments, strict=True):
            corner, style = (
                (x - group.width / 2, y - _BOX_HEIGHT / 2),
                "round,pad=0,rounding_size=0.05",
            )
            box = FancyBboxPatch(corner, group.width, _BOX_HEIGHT, style, zorder=2)
            box.set(facecolor=_SEGMENT_COLORS[segment], edgecolor=GREY, linewidth=0.6)
            axes.add_artist(box)
            axes.text(x, y, label, ha="center", va="center", fontsize=8, family=fonts)


def _describe_relation(graph: HeteroData, edge_types: list[EdgeType]) -> str:
    endpoints = ", ".join(f"{source} → {target}" for source, _, target in edge_types)
    if len(edge_types) > _MAX_LEGEND_TYPES:
        endpoints = f"{len(edge_types)} edge types"
    edge_count = sum(graph[edge_type].num_edges for edge_type in edge_types)
    return f"{edge_types[0][1]}: {endpoints}; {edge_count:,} edges"
