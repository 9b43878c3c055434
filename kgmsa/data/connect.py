"""A transform that connects all node types of a sample graph."""

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import NodeStorage
from torch_geometric.transforms import BaseTransform

from kgmsa.schema import AUDIO, SEGMENTS, TOKEN, TOKEN_TO_WORD, VISION, WORD

#: The type of the virtual node that represents a whole sample.
SAMPLE = "sample"


class ConnectNodeTypes(BaseTransform):
    """Connects all node types through one virtual ``sample`` node, for heterogeneous GNNs.

    Afterwards every node type receives messages, and any two nodes of a sample are at most two
    hops apart. The number of edges is linear in the number of nodes. The added edge types are:

    - ``(word, "contains", token)``, the reverse of ``part_of``;
    - ``(t, "adjacent_to", t)`` for ``word``, ``audio`` and ``vision``, into each node from the
      previous and the next one. At either end of a sequence or ``segment``, a self-loop
      replaces the missing neighbor;
    - ``(t, "belongs_to", sample)`` and ``(sample, "includes", t)`` for every node type ``t``.

    Apply it after any transform that adds node types.

    Example:
        >>> dataset = store.dataset("train", transform=ConnectNodeTypes())
        >>> conv = HGTConv(64, 64, dataset[0].metadata())
    """

    #: Transforming a batch equals collating its transformed graphs.
    supports_batches = True

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` with the ``sample`` node and the added edges.

        :meta private:
        """
        tokens = data[TOKEN]
        device = tokens.id.device
        sample_indices = {
            node_type: _get_sample_index(nodes, device)
            for node_type, nodes in data.node_items()
            if node_type != SAMPLE
        }
        data[SAMPLE].num_nodes = len(tokens.ptr) - 1 if "ptr" in tokens else 1
        if "ptr" in tokens:
            data[SAMPLE].batch = torch.arange(data[SAMPLE].num_nodes, device=device)
            data[SAMPLE].ptr = torch.arange(data[SAMPLE].num_nodes + 1, device=device)

        data[WORD, "contains", TOKEN].edge_index = data[TOKEN_TO_WORD].edge_index.flip(0)
        for node_type, sample_index in sample_indices.items():
            if node_type in (WORD, AUDIO, VISION):
                sequence_index = sample_index
                if "segment" in data[node_type]:
                    sequence_index = sample_index * len(SEGMENTS) + data[node_type].segment
                adjacent_edges = _build_adjacent_edges(sequence_index)
                data[node_type, "adjacent_to", node_type].edge_index = adjacent_edges
            edge_index = torch.stack([torch.arange(len(sample_index), device=device), sample_index])
            data[node_type, "belongs_to", SAMPLE].edge_index = edge_index
            data[SAMPLE, "includes", node_type].edge_index = edge_index.flip(0)
        return data


def _get_sample_index(nodes: NodeStorage, device: torch.device) -> Tensor:
    if "batch" in nodes:
        return nodes.batch
    return torch.zeros(nodes.num_nodes, dtype=torch.long, device=device)


def _build_adjacent_edges(sequence_index: Tensor) -> Tensor:
    """Return two edges into each node. A fixed edge count needs no GPU synchronization."""
    nodes = torch.arange(len(sequence_index), device=sequence_index.device)
    targets = nodes.unsqueeze(1).expand(-1, 2)
    neighbors = torch.stack([nodes - 1, nodes + 1], dim=1).clamp(0, max(len(nodes) - 1, 0))
    sources = torch.where(sequence_index[neighbors] == sequence_index[targets], neighbors, targets)
    return torch.stack([sources.flatten(), targets.flatten()])
