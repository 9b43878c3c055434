"""A linear probe on frozen features."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from kgmsa.data.inputs import MAX_Z_SCORE
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.losses import LossName
from kgmsa.models.baselines.base import Baseline
from kgmsa.models.interface import ModelSpec, Output, Targets
from kgmsa.models.wiring import Wiring
from kgmsa.nn import Float32Linear
from kgmsa.settings import settings

#: Each modality's features are scaled by this value over their width. Adam moves every weight at
#: about the same rate, so a wide modality would otherwise dominate a narrow one.
_REFERENCE_WIDTH = 512
_MIN_VARIANCE = 1e-6
#: On centered features, only the bias can fit the class frequencies. At the weights' rate, it would
#: be far from its optimum in the epoch that validation selects.
_BIAS_LEARNING_RATE = 0.03


@settings
class ProbeConfig:
    """The hyperparameters of ``probe``.

    Args:
        loss: The task loss. ``auto`` is MSE for regression and cross-entropy for classification.
    """

    loss: LossName = "auto"


@dataclass(frozen=True, kw_only=True)
class _ProbeOutput(Output):
    means: Mapping[str, Tensor]
    present: Mapping[str, Tensor]


class _RunningStandardizer(nn.Module):
    """Standardizes each column with the moments of all rows passed to :meth:`update`."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        scale = self.variance.rsqrt().masked_fill(self.variance < _MIN_VARIANCE, 0)
        return ((x - self.mean) * scale).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)

    @torch.no_grad()
    def update(self, x: Tensor, mask: Tensor) -> None:
        """Add the rows of ``x`` that ``mask`` selects."""
        row_count = mask.sum()
        self.count += row_count
        total_count = self.count.clamp(min=1)
        weights = mask.unsqueeze(1) / total_count
        deviations = x - self.mean
        shift = (weights * deviations).sum(dim=0)
        # Both terms are centered on the new mean: subtracting squares would cancel in float32.
        self.variance.add_(shift.square()).mul_(1 - row_count / total_count)
        self.variance += (weights * (deviations - shift).square()).sum(dim=0)
        self.mean += shift


class Probe(Baseline):
    """Baseline: one linear layer on the standardized mean of each modality's frozen features.

    Its preset freezes the encoder. The weights start at zero, so the choice of the epoch on
    validation regularizes them, as a ridge penalty would.
    """

    Config = ProbeConfig
    regression_loss = "mse"

    def __init__(self, config: ProbeConfig, spec: ModelSpec, encoder: TextEncoder | None) -> None:
        super().__init__(config, spec, encoder)
        widths = self.sequences.widths
        self.standardizers = nn.ModuleDict(
            {name: _RunningStandardizer(width) for name, width in widths.items()}
        )
        self.head = Float32Linear(sum(widths.values()), spec.task.num_outputs)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, batch: HeteroData) -> Output:
        """Predict from the standardized means. An absent modality contributes zero."""
        batch_view = Wiring(batch)
        features, layouts = self.sequences(batch_view), batch_view.layouts(self.spec.modalities)
        means = {name: layout.mean(features[name]).float() for name, layout in layouts.items()}
        present = {name: layout.present for name, layout in layouts.items()}
        columns = [
            self.standardizers[name](x) * (present[name] * _REFERENCE_WIDTH / x.size(1))[:, None]
            for name, x in means.items()
        ]
        embedding = torch.cat(columns, dim=1)
        return _ProbeOutput(self.head(embedding), embedding=embedding, means=means, present=present)

    def learning_rates(self) -> dict[str, float]:
        """Return the learning rate of the bias, which is independent of ``learning_rate``."""
        return {"head.bias": _BIAS_LEARNING_RATE}

    def loss(self, output: _ProbeOutput, targets: Targets) -> Tensor:  # type: ignore[override]
        """Return the mean task loss, and in training mode update the standardization."""
        # Not in `forward`, which also sees padding samples.
        for name, standardizer in self.standardizers.items() if self.training else ():
            assert isinstance(standardizer, _RunningStandardizer)
            standardizer.update(output.means[name], output.present[name])
        return super().loss(output, targets)
