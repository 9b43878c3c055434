"""A knowledge layer. Use it with: --set model.knowledge=gated_conv:GatedConv"""

import torch
from torch_geometric.nn import MessagePassing


class GatedConv(MessagePassing):
    """Each node decides, channel by channel, how much to take from its neighbours."""

    def __init__(self, channels: int, aggr: str = "mean"):
        super().__init__(aggr=aggr)
        self.gate = torch.nn.Linear(2 * channels, channels)

    def forward(self, x, edge_index, edge_weight):
        found = self.propagate(edge_index, x=x, edge_weight=edge_weight)
        return x + self.gate(torch.cat([x, found], dim=1)).sigmoid() * found

    def message(self, x_j, edge_weight):
        return edge_weight.unsqueeze(1) * x_j
