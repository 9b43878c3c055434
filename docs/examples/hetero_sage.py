"""A heterogeneous model. Use it with: --model hetero_sage:HeteroSAGE"""

import torch
from torch import nn
from torch_geometric.nn import HeteroConv, SAGEConv, global_mean_pool

from kgmsa.data import ConnectNodeTypes
from kgmsa.losses import choose_loss
from kgmsa.models import Model, NodeEncoder, Output


class HeteroSAGE(Model):
    """One SAGEConv for each edge type, followed by the mean of each node type."""

    def __init__(self, config, spec, encoder):
        super().__init__(config, spec, encoder)
        self.node_encoder = NodeEncoder.from_model(self, 32)
        node_types, edge_types = self.node_encoder.metadata()
        self.conv = HeteroConv({edge_type: SAGEConv(32, 32) for edge_type in edge_types})
        self.head = nn.Linear(32 * len(node_types), spec.task.num_outputs)
        self.task_loss = choose_loss("auto", spec.task)

    def forward(self, batch):
        batch = ConnectNodeTypes()(batch)  # adds the types that metadata() lists
        x_dict = self.conv(self.node_encoder(batch), self.node_encoder.get_edge_index_dict(batch))
        means = [
            global_mean_pool(x.relu().float(), batch[node_type].batch, batch["sample"].num_nodes)
            for node_type, x in x_dict.items()
        ]
        return Output(self.head(torch.cat(means, dim=1)).float())

    def loss(self, output, targets):
        return self.task_loss(output.scores, targets.label).mean()
