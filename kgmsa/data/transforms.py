"""PyG transforms on sample graphs."""

from collections.abc import Iterable
from itertools import product

import torch
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import NodeStorage
from torch_geometric.transforms import BaseTransform

from kgmsa.schema import (
    AUDIO,
    SEQUENCE_NODES,
    SUMMARY_TOKENS,
    VISION,
    attention_edges,
    summary_nodes,
)


class CrossModalEdges(BaseTransform):
    """Adds explicit edges for the attention that the models otherwise compute densely.

    Each edge type is ``(source, "attended_by", target)``, and a model attends over those that
    are present. They connect the sequences to one another and to themselves, each sequence to its
    ``<modality>_summary`` nodes, which the transform adds, and the summary nodes to one another.
    The tokens of a target or context are not sources, and ``window`` does not restrict them.

    Args:
        window: Connects only nodes that are less than this fraction of the clip apart; at 0, only
            nodes that overlap in time. The nodes of each type are assumed to be evenly spaced
            over the clip. If ``None``, all pairs are connected.
        summary_tokens: The number of summary nodes for each non-empty sequence.
        relations: The pairs of source and target node types to connect, or ``None`` for all.
    """

    def __init__(
        self,
        window: float | None = None,
        summary_tokens: int = SUMMARY_TOKENS,
        relations: Iterable[tuple[str, str]] | None = None,
    ) -> None:
        self.window = window
        self.summary_tokens = summary_tokens
        self.relations = None if relations is None else list(relations)

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` with summary nodes and ``attended_by`` edges.

        :meta private:
        """
        summary_types = {
            node_type: summary_nodes(modality)
            for modality, node_type in SEQUENCE_NODES.items()
            if node_type in data.node_types
        }
        for node_type, summary_type in summary_types.items():
            data[summary_type].num_nodes = self.summary_tokens if data[node_type].num_nodes else 0
        all_relations = [
            *product(summary_types, repeat=2),
            *summary_types.items(),
            *product(summary_types.values(), repeat=2),
        ]
        for source, target in all_relations if self.relations is None else self.relations:
            edge_index = self._build_edge_index(
                *(_count_timed_nodes(data[node_type]) for node_type in (source, target))
            )
            if "segment" in data[target]:
                context_edges = torch.cartesian_prod(
                    torch.arange(_count_timed_nodes(data[source])),
                    data[target].segment.nonzero().flatten(),
                )
                edge_index = torch.cat([edge_index, context_edges.T], dim=1)
            data[attention_edges(source, target)].edge_index = edge_index
        return data

    def _build_edge_index(self, source_count: int, target_count: int) -> torch.Tensor:
        # In units of 1 / (sources * targets) of the clip, each node's start is an integer.
        start_offset = (
            torch.arange(source_count)[:, None] * target_count
            - torch.arange(target_count) * source_count
        )
        gap = torch.maximum(start_offset - source_count, -start_offset - target_count)
        window = 1 if self.window is None else self.window
        return (gap < window * source_count * target_count).nonzero().T.contiguous()

    def __repr__(self) -> str:
        return f"CrossModalEdges(window={self.window})"


def _count_timed_nodes(nodes: NodeStorage) -> int:
    """Count the nodes that span the clip, which precede those of a target or context."""
    return int((nodes.segment == 0).sum()) if "segment" in nodes else nodes.num_nodes


class TemporalEdges(BaseTransform):
    """Connects each audio or vision frame to itself and its temporal neighbors.

    The edge type is ``(modality, "attended_by", modality)``, so KD-MSA's encoders attend
    over these edges instead of over the whole clip.

    Args:
        reach: The maximum distance, in frames, between connected nodes.
    """

    def __init__(self, reach: int = 4) -> None:
        self.reach = reach

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` with ``attended_by`` edges within audio and within vision.

        :meta private:
        """
        for modality in AUDIO, VISION:
            if modality in data.node_types:
                adjacency = (data[modality].pos[:, None] - data[modality].pos).abs() <= self.reach
                data[
                    attention_edges(modality, modality)
                ].edge_index = adjacency.nonzero().T.contiguous()
        return data
