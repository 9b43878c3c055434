"""HFM's fusion: first within each modality, then between them."""

import torch
from torch import Tensor, nn
from torch_geometric.utils import scatter, softmax

from kgmsa.nn.fusion.modality_weights import softmax_over_present
from kgmsa.nn.layout import Layout
from kgmsa.nn.linear import Float32Linear, NodeLinear
from kgmsa.nn.module_utils import format_repr, reset_children


def tanh_scorer(in_channels: int, hidden_channels: int) -> nn.Sequential:
    """Build a two-layer tanh MLP that outputs one attention logit.

    The output layer has no bias, because a softmax would cancel it.

    Args:
        in_channels: The size of each input.
        hidden_channels: The size of the hidden layer.

    Returns:
        A module that maps ``[*, in_channels]`` to float32 ``[*, 1]``.
    """
    return nn.Sequential(
        NodeLinear(in_channels, hidden_channels),
        nn.Tanh(),
        Float32Linear(hidden_channels, 1, bias=False),
    )


class GuidedPooling(nn.Module):
    r"""The guided attention pooling of HFM (Cai et al., 2019).

    .. math::
        \mathbf{v} = \sum_i \operatorname{mean}_n \operatorname{softmax}_i\bigl(\mathbf{w}_n^\top
        \tanh(\mathbf{W}_n [\mathbf{x}_i; \mathbf{g}_n] + \mathbf{b}_n)\bigr) \mathbf{x}_i

    The mean is over the guidance vectors :math:`\mathbf{g}_n` present in the sample. The output
    is zero for a sample without nodes.

    Args:
        channels: The size of each node and guidance vector.
        num_guides: The number of guidance vectors.
    """

    def __init__(self, channels: int, num_guides: int) -> None:
        super().__init__()
        self.channels = channels
        self.scorers = nn.ModuleList(tanh_scorer(2 * channels, channels) for _ in range(num_guides))

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(self, x: Tensor, layout: Layout, guides: Tensor, present: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            x: Node features, ``[N, channels]``.
            layout: The layout of ``x``.
            guides: Guidance vectors, ``[B, num_guides, channels]``.
            present: Boolean mask ``[B, num_guides]`` of the guidance vectors to use.

        Returns:
            The float32 pooled features, ``[B, channels]``.
        """
        pairs = zip(self.scorers, guides.index_select(0, layout.index).unbind(dim=1), strict=True)
        logits = torch.cat([scorer(torch.cat([x, guide], dim=1)) for scorer, guide in pairs], dim=1)
        if layout.mask is not None:
            logits = logits.masked_fill(~layout.mask.unsqueeze(1), torch.finfo(logits.dtype).min)
        attention = softmax(logits, layout.index, num_nodes=layout.num_samples)
        guide_weights = softmax_over_present(torch.zeros_like(present), present)
        weights = (attention * guide_weights[layout.index]).sum(dim=1, keepdim=True)
        return scatter(weights * x, layout.index, dim_size=layout.num_samples)

    def __repr__(self) -> str:
        return format_repr(self, self.channels, num_guides=len(self.scorers))


class WeightedFusion(nn.Module):
    r"""The attention-weighted mean of modality vectors of HFM (Cai et al., 2019).

    .. math::
        \alpha_m = \operatorname{softmax}_m\bigl(\mathbf{w}_m^\top
        \tanh(\mathbf{W}_m \mathbf{v}_m + \mathbf{b}_m)\bigr), \quad
        \mathbf{h} = \sum_m \alpha_m \tanh(\mathbf{W}'_m \mathbf{v}_m + \mathbf{b}'_m)

    Args:
        channels: The size of each input and output.
        num_modalities: The number of modalities.
    """

    def __init__(self, channels: int, num_modalities: int) -> None:
        super().__init__()
        self.channels = channels
        self.scorers = nn.ModuleList(tanh_scorer(channels, channels) for _ in range(num_modalities))
        self.lins = nn.ModuleList(nn.Linear(channels, channels) for _ in range(num_modalities))

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(self, vectors: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Run the forward pass.

        Args:
            vectors: One vector per modality, ``[B, num_modalities, channels]``.
            present: Boolean mask ``[B, num_modalities]`` of the modalities in each sample.

        Returns:
            The fused features ``[B, channels]`` and the weights ``[B, num_modalities]``. A
            missing modality has weight 0.
        """
        logits = torch.cat([scorer(vectors[:, m]) for m, scorer in enumerate(self.scorers)], dim=1)
        values = torch.stack([lin(vectors[:, m]) for m, lin in enumerate(self.lins)], dim=1).tanh()
        weights = softmax_over_present(logits, present)
        return (weights.unsqueeze(2) * values).sum(dim=1), weights

    def __repr__(self) -> str:
        return format_repr(self, self.channels, num_modalities=len(self.scorers))
