"""Fusion by concatenation of mean-pooled features."""

import torch
from torch_geometric.data import HeteroData

from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models.baselines.base import Baseline, BaselineConfig
from kgmsa.models.interface import ModelSpec, Output
from kgmsa.models.wiring import Wiring
from kgmsa.nn import score_head
from kgmsa.settings import Count, settings


@settings
class ConcatConfig(BaselineConfig):
    """The hyperparameters of ``concat`` and ``text``.

    Args:
        channels: The hidden size of the head.
    """

    channels: Count = 256


class Concat(Baseline):
    """Baseline: the mean of each modality's nodes, concatenated, and a two-layer head."""

    Config = ConcatConfig

    def __init__(self, config: ConcatConfig, spec: ModelSpec, encoder: TextEncoder | None) -> None:
        super().__init__(config, spec, encoder)
        joint_channels = sum(self.sequences.widths.values())
        self.head = score_head(
            joint_channels, config.channels, spec.task.num_outputs, config.dropout
        )

    def forward(self, batch: HeteroData) -> Output:
        """Predict from the concatenated means of the modalities."""
        batch_view = Wiring(batch)
        features, layouts = self.sequences(batch_view), batch_view.layouts(self.spec.modalities)
        means = [layout.mean(features[name]) for name, layout in layouts.items()]
        embedding = torch.cat(means, dim=1)
        return Output(self.head(embedding), embedding=embedding)
