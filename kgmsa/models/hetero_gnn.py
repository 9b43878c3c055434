"""A heterogeneous GNN over the whole sample graph."""

from dataclasses import field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from torch_geometric.data import HeteroData
from torch_geometric.utils import scatter

from kgmsa.data import ConnectNodeTypes
from kgmsa.data.connect import SAMPLE
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models.baselines.base import Baseline, BaselineConfig
from kgmsa.models.interface import Output
from kgmsa.models.node_encoder import NodeEncoder
from kgmsa.models.resolvers import Layer, create_hetero_conv
from kgmsa.models.spec import ModelSpec
from kgmsa.nn import score_head
from kgmsa.nn.conv.adapters import convolve_hetero, get_edge_weight
from kgmsa.settings import Count, settings


@settings
class HeteroGNNConfig(BaselineConfig):
    """The hyperparameters of ``hetero-gnn``.

    Args:
        conv: The convolution: heterogeneous like ``HGTConv``, relational like ``RGCNConv``, or
            bipartite like ``SAGEConv``, which is instantiated once for each edge type.
        conv_options: Keyword arguments of the convolution.
        channels: The feature size of all nodes.
        layers: The number of message passing layers.
        heads: The number of attention heads, if the convolution has them.
    """

    conv: Layer = "HGTConv"
    conv_options: dict[str, Any] = field(default_factory=dict)
    channels: Count = 64
    layers: Count = 2
    heads: Count = 2


class HeteroGNN(Baseline):
    r"""Message passing over the whole sample graph, with any heterogeneous convolution.

    The model applies :class:`~kgmsa.data.ConnectNodeTypes` and a :class:`NodeEncoder`, and then in
    each layer, for each node type :math:`t`,

    .. math::
        \mathbf{X}'_t = \operatorname{LayerNorm}\bigl(\mathbf{X}_t
        + \operatorname{GELU}(\operatorname{Conv}(\mathbf{X}, \mathcal{E})_t)\bigr)

    A two-layer head predicts from the concatenated means of the node types.

    Args:
        config: The hyperparameters.
        spec: The task, modalities and input statistics.
        encoder: The text encoder, or ``None`` if the text modality is disabled.
    """

    Config = HeteroGNNConfig

    def __init__(
        self, config: HeteroGNNConfig, spec: ModelSpec, encoder: TextEncoder | None
    ) -> None:
        super().__init__(config, spec, encoder)
        channels = config.channels
        self.node_encoder = NodeEncoder.from_model(self, channels)
        metadata = self.node_encoder.metadata()
        self.convs = nn.ModuleList(
            create_hetero_conv(config.conv, config.conv_options, channels, metadata, config.heads)
            for _ in range(config.layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(config.layers))
        self.dropout = nn.Dropout(config.dropout)
        self.head = score_head(
            len(metadata[0]) * channels, 4 * channels, spec.task.num_outputs, config.dropout
        )

    def forward(self, batch: HeteroData) -> Output:
        """Connect the node types, pass messages, and predict from the mean of each type.

        :meta private:
        """
        graph = ConnectNodeTypes()(batch)
        edge_index_dict = self.node_encoder.get_edge_index_dict(graph)
        edge_weight_dict = {
            edge_type: get_edge_weight(graph[edge_type]) for edge_type in edge_index_dict
        }
        x_dict = self.node_encoder(graph)  # [num_nodes, channels] by node type
        for conv, norm in zip(self.convs, self.norms, strict=True):
            updates = convolve_hetero(conv, x_dict, edge_index_dict, edge_weight_dict)
            x_dict |= {
                node_type: norm(x_dict[node_type] + self.dropout(gelu(update)))
                for node_type, update in updates.items()
            }
        means = [_pool_nodes(x, node_type, graph) for node_type, x in x_dict.items()]
        embedding = torch.cat(means, dim=1)  # [batch_size, node_types * channels]
        return Output(self.head(embedding), embedding=embedding)


def _pool_nodes(x: Tensor, node_type: str, graph: HeteroData) -> Tensor:
    """Return each sample's mean, ``[batch_size, channels]``; zeros if it has no such node."""
    if node_type == SAMPLE:
        return x.float()
    sample_index = graph[node_type, "belongs_to", SAMPLE].edge_index[1]
    sample_count = graph[SAMPLE].num_nodes
    if "segment" in graph[node_type]:
        # Target and context nodes are not pooled; their messages reach the sample node.
        sample_index = sample_index.masked_fill(graph[node_type].segment > 0, sample_count)
        return scatter(x.float(), sample_index, dim_size=sample_count + 1, reduce="mean")[:-1]
    return scatter(x.float(), sample_index, dim_size=sample_count, reduce="mean")
