"""A fusion model. Use it with: --model weighted_sum:WeightedSum"""

import torch
from torch import nn

from kgmsa.losses import choose_loss
from kgmsa.models import Model, Output, Wiring
from kgmsa.nn import mlp, softmax_over_present
from kgmsa.schema import SEQUENCE_NODES
from kgmsa.settings import Count, settings


@settings
class WeightedSumConfig:
    channels: Count = 64


class WeightedSum(Model):
    """Pools each modality, and adds them with weights that vary by sample."""

    Config = WeightedSumConfig

    def __init__(self, config, spec, encoder):
        super().__init__(config, spec, encoder)
        channels, self.embed = config.channels, nn.ModuleDict()
        for modality, width in self.sequences.widths.items():
            self.embed[modality] = mlp(width, channels, channels)
        self.relevance = nn.Linear(channels, 1, bias=False)
        self.head = nn.Linear(channels, spec.task.num_outputs)
        self.task_loss = choose_loss("auto", spec.task)

    def forward(self, batch):
        graphs = Wiring(batch)
        nodes = self.sequences(graphs)  # [nodes, width] for each modality
        layouts = {m: graphs.layout(SEQUENCE_NODES[m]) for m in nodes}
        pooled = [layouts[m].mean(self.embed[m](x)) for m, x in nodes.items()]
        pooled = torch.stack(pooled, dim=1)  # [B, modalities, channels]
        present = torch.stack([layout.present for layout in layouts.values()], dim=1)
        weights = softmax_over_present(self.relevance(pooled).squeeze(2), present)
        scores = self.head((weights.unsqueeze(2) * pooled).sum(dim=1)).float()
        return Output(scores, weights=dict(zip(nodes, weights.T, strict=True)))

    def loss(self, output, targets):
        return self.task_loss(output.scores, targets.label).mean()
