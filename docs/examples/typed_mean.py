"""A heterogeneous layer. Use it with: --model hetero-gnn --set model.conv=typed_mean:TypedMean"""

import torch
from torch_geometric.utils import scatter


class TypedMean(torch.nn.Module):
    """Sums, over the edge types, a linear map of the mean of each node's neighbors."""

    def __init__(self, channels: int, metadata):
        super().__init__()
        self.linears = torch.nn.ModuleDict(
            {"__".join(edge_type): torch.nn.Linear(channels, channels) for edge_type in metadata[1]}
        )

    def forward(self, x_dict, edge_index_dict):
        out = dict.fromkeys(x_dict, 0)
        for edge_type, (sources, targets) in edge_index_dict.items():
            source_type, _, target_type = edge_type
            messages, node_count = x_dict[source_type][sources], len(x_dict[target_type])
            mean = scatter(messages, targets, dim_size=node_count, reduce="mean")
            out[target_type] = out[target_type] + self.linears["__".join(edge_type)](mean)
        return out
