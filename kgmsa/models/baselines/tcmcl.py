"""TCMCL: text-centric multimodal contrastive learning (Peng et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad
from torch_geometric.data import HeteroData

from kgmsa.features.text_encoder import TextEncoder
from kgmsa.losses import info_nce, masked_mean
from kgmsa.models.alignment import FrameAlignment
from kgmsa.models.baselines.base import Baseline, BaselineConfig
from kgmsa.models.baselines.pooler_head import PoolerHead
from kgmsa.models.interface import ModelSpec, Output, Targets
from kgmsa.models.wiring import Wiring
from kgmsa.nn import Layout, NodeLinear
from kgmsa.nn.attention.channel_attention import ChannelAttention
from kgmsa.nn.layout import PaddedRows
from kgmsa.schema import TEXT, TOKEN
from kgmsa.settings import Count, NonNegative, Positive, settings

_PROJECTION_CHANNELS = 128
_EMBEDDING_STD = 0.3


@settings
class TCMCLConfig(BaselineConfig):
    """The hyperparameters of TCMCL.

    Args:
        length: The number of tokens that fusion reads; the encoder reads all of them.
        heads: The number of attention heads; it must divide ``length``.
        frame_channels: The size that audio and vision features are projected to. With ``null``,
            they are not projected, as in the authors' code.
        channel_embeddings: Add a learned vector over time to each projected channel. Without it,
            only the signs remain of features that are constant over time, such as an image's.
        instance_weight: The weight of the contrastive loss between a sample's two enhanced texts.
        sentiment_weight: The weight of the contrastive loss between samples of equal sentiment.
        temperature: The temperature of both contrastive losses.
    """

    length: Count = 50
    heads: Count = 5
    frame_channels: Count | None = 32
    channel_embeddings: bool = True
    instance_weight: NonNegative = 0.05
    sentiment_weight: NonNegative = 0.1
    temperature: Positive = 0.7


@dataclass(frozen=True, kw_only=True)
class TCMCLOutput(Output):
    """TCMCL's prediction, and the intermediate values that its loss needs.

    Args:
        enhanced: The text enhanced by each other modality, ``[batch_size, length, width]``.
        present: Whether a sample has that modality, ``[batch_size]``.
    """

    enhanced: Mapping[str, Tensor]
    present: Mapping[str, Tensor]


class TCMCL(Baseline):
    """Baseline: text channels attend to aligned audio and vision, with two contrastive losses."""

    Config = TCMCLConfig
    needs_text = True
    regression_loss = "mse"

    def __init__(self, config: TCMCLConfig, spec: ModelSpec, encoder: TextEncoder | None) -> None:
        super().__init__(config, spec, encoder)
        widths = self.sequences.widths
        width = widths[TEXT]
        self.alignment, self.frame_projections = FrameAlignment(self.spec.inputs), nn.ModuleDict()
        for name in self.spec.inputs:
            self.frame_projections[name] = (
                NodeLinear(widths[name], config.frame_channels, bias=False)
                if config.frame_channels
                else nn.Identity()
            )
        if self.spec.inputs:
            self.enhancement = ChannelAttention(config.length, config.heads, config.dropout)
            self.projection = nn.Sequential(
                NodeLinear(width, width), nn.ReLU(), NodeLinear(width, _PROJECTION_CHANNELS)
            )
        self.channel_embeddings: nn.Parameter | None = None
        if self.spec.inputs and config.frame_channels and config.channel_embeddings:
            shape = config.length, config.frame_channels
            self.channel_embeddings = nn.Parameter(_EMBEDDING_STD * torch.randn(shape))
        self.head = PoolerHead(width, spec.task.num_outputs, config.dropout)

    def forward(self, batch: HeteroData) -> TCMCLOutput:
        """Enhance the text with each modality, and predict from the sum at the first token."""
        batch_view = Wiring(batch)
        features, layout = self.sequences(batch_view), batch_view.layout(TOKEN)
        text, enhanced = self._pad_to_length(features[TEXT], layout), {}
        for name, projection in self.frame_projections.items():
            aligned = projection(self.alignment(features[name], name, batch_view))
            source = self._pad_to_length(aligned.float(), layout)
            if self.channel_embeddings is not None:
                source = source + self.channel_embeddings
            enhanced[name] = self.enhancement(text, source)
        scores, pooled = self.head(sum(x[:, 0] for x in enhanced.values() or [text]))
        present = {name: x.present for name, x in batch_view.layouts(enhanced).items()}
        return TCMCLOutput(scores, embedding=pooled, enhanced=enhanced, present=present)

    def loss(self, output: TCMCLOutput, targets: Targets) -> Tensor:  # type: ignore[override]
        """Return the task loss plus the instance and sentiment contrastive losses."""
        config, loss, present = self.config, super().loss(output, targets), output.present
        if not output.enhanced:
            return loss
        # Both losses compare means over the channels, which are [batch_size, length].
        projected = {
            name: self.projection(x).float().mean(dim=2) for name, x in output.enhanced.items()
        }
        for first, second in permutations(projected, 2):
            has_both, positives = present[first] & present[second], output.enhanced[second].mean(2)
            losses = info_nce(projected[first], positives, has_both, config.temperature)
            loss = loss + config.instance_weight * masked_mean(losses, has_both)
        sentiment = targets.label.sign() if self.spec.task.is_regression else targets.label
        sentiment_loss = _compute_supervised_contrastive_loss(
            torch.cat(list(projected.values())),
            sentiment.reshape(len(sentiment), -1).repeat(len(projected), 1),
            torch.cat(list(present.values())),
            config.temperature,
        )
        return loss + config.sentiment_weight * sentiment_loss

    def _pad_to_length(self, x: Tensor, layout: Layout) -> Tensor:
        """Return each utterance's first tokens, zero-padded to ``[batch_size, length, C]``."""
        rows = PaddedRows(layout).pad(x if layout.mask is None else x * layout.mask.unsqueeze(1))
        return pad(rows, (0, 0, 0, self.config.length - rows.size(1)))


def _compute_supervised_contrastive_loss(
    x: Tensor, labels: Tensor, used: Tensor, temperature: float
) -> Tensor:
    """Return the loss of Khosla et al. (2020), for which equal rows of ``labels`` are positives."""
    x = normalize(x, dim=1)
    is_pair = used & used.unsqueeze(1) & ~torch.eye(len(x), dtype=torch.bool, device=x.device)
    is_positive = is_pair & (labels == labels.unsqueeze(1)).all(dim=2)
    logits = ((x @ x.T).float() / temperature).masked_fill(~is_pair, torch.finfo(x.dtype).min)
    positive_counts = is_positive.sum(dim=1)
    losses = -torch.where(is_positive, logits.log_softmax(dim=1), 0).sum(dim=1)
    return temperature * masked_mean(losses / positive_counts.clamp(min=1), positive_counts > 0)
