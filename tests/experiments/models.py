"""Minimal, fast models that tests reference as ``module:Class``."""

from typing import ClassVar

import torch
from torch import nn

from kgmsa.models import Model, Output
from kgmsa.models.wiring import Wiring
from kgmsa.schema import SEQUENCE_NODES
from kgmsa.settings import Fraction, settings
from tests.helpers import CPU_FP32

FAST_OPTIONS = {"epochs": 1, **CPU_FP32}


@settings
class PooledConfig:
    dropout: Fraction = 0.1
    raise_in_loss: bool = False


class MeanPoolingModel(Model):
    Config = PooledConfig

    def __init__(self, config, spec, encoder):
        super().__init__(config, spec, encoder)
        feature_count = sum(self.sequences.widths.values())
        self.head = nn.Sequential(
            nn.Dropout(config.dropout), nn.Linear(feature_count, spec.task.num_outputs)
        )

    def forward(self, batch):
        batch_view = Wiring(batch)
        features = self.sequences(batch_view).items()
        pooled = [batch_view.layout(SEQUENCE_NODES[name]).mean(x) for name, x in features]
        return Output(self.head(torch.cat(pooled, dim=1)))

    def loss(self, output, targets):
        if self.config.raise_in_loss:
            raise ValueError("injected loss error")
        if self.spec.task.is_regression:
            return (output.scores[:, 0] - targets.label).abs().mean()
        return nn.functional.cross_entropy(output.scores, targets.label.long())


class DoubledOutputModel(MeanPoolingModel):
    ablations: ClassVar = [{"name": "None", "settings": {"model.dropout": 0}}]
    search_space: ClassVar = {"model.dropout": [0.0, 0.5]}

    def forward(self, batch):
        return Output(2 * super().forward(batch).scores)


class ForwardErrorModel(MeanPoolingModel):
    def forward(self, batch):
        raise ZeroDivisionError("injected forward error")


POOLED, DOUBLED, CRASHING = (
    f"{__name__}:{cls.__name__}"
    for cls in (MeanPoolingModel, DoubledOutputModel, ForwardErrorModel)
)
