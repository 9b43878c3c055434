"""Per-sample modality weights (KD-MSA eq. 5)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kgmsa.nn.attention.transformer import mlp
from kgmsa.nn.module_utils import format_repr, reset_children


def softmax_over_present(logits: Tensor, present: Tensor) -> Tensor:
    """Compute a masked softmax over modalities.

    Args:
        logits: The logits, ``[B, modalities]``.
        present: Boolean mask ``[B, modalities]`` of the modalities in each sample.

    Returns:
        Float32 weights ``[B, modalities]``. A missing modality has weight 0.
    """
    logits = logits.float().masked_fill(~present, torch.finfo(torch.float32).min)
    return logits.softmax(dim=1) * present


def error_weights(estimates: Tensor, reference: Tensor, present: Tensor, k: float) -> Tensor:
    r"""Weight each modality by the squared error of its prediction (KD-MSA eq. 5).

    .. math::
        W_m = \operatorname{softmax}_m\bigl(-k \lVert \hat{y}_m - y \rVert^2\bigr)

    Args:
        estimates: Regression outputs or class probabilities, ``[B, modalities, outputs]``.
        reference: The target :math:`y` on the same scale, ``[B, outputs]``.
        present: Boolean mask ``[B, modalities]`` of the modalities in each sample.
        k: The inverse temperature. A larger value favors the modality with the smallest error.

    Returns:
        Float32 weights ``[B, modalities]``, detached from the autograd graph.
    """
    errors = (estimates.float() - reference.float().unsqueeze(1)).detach()
    return softmax_over_present(-k * errors.square().sum(dim=2), present)


class WeightGate(nn.Module):
    r"""Predicts the modality weights of `KD-MSA <https://doi.org/10.3390/sym17091401>`__ (eq. 5).

    Unlike :func:`error_weights`, it needs no label. Its inputs are detached, so no gradient
    propagates to the features :math:`\mathbf{h}_m` or the predictions :math:`\hat{y}_m`.

    .. math::
        \mathbf{w} = \operatorname{softmax}\bigl(\operatorname{MLP}\bigl(\Vert_m
        [\mathbf{W}_m \mathbf{h}_m + \mathbf{b}_m; \hat{y}_m; \hat{y}_m^2]\bigr)\bigr)

    Args:
        widths: The feature size of each modality.
        num_outputs: The size of each modality's prediction.
        hidden_channels: The size to which each modality's features are projected.
    """

    def __init__(self, widths: Sequence[int], num_outputs: int, hidden_channels: int = 16) -> None:
        super().__init__()
        self.widths, self.num_outputs = list(widths), num_outputs
        self.hidden_channels = hidden_channels
        self.reductions = nn.ModuleList(nn.Linear(width, hidden_channels) for width in widths)
        joint_channels = len(widths) * (hidden_channels + 2 * num_outputs)
        self.mlp = mlp(joint_channels, 4 * hidden_channels, len(widths))

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(self, features: Sequence[Tensor], estimates: Tensor, present: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            features: Features ``[B, widths[m]]`` for each modality.
            estimates: The unimodal predictions, ``[B, modalities, num_outputs]``.
            present: Boolean mask ``[B, modalities]`` of the modalities in each sample.

        Returns:
            Float32 weights ``[B, modalities]``. A missing modality has weight 0.
        """
        reduced = [lin(x.detach()) for lin, x in zip(self.reductions, features, strict=True)]
        estimates = estimates.detach()
        joint = torch.cat([torch.stack(reduced, dim=1), estimates, estimates.square()], dim=2)
        return softmax_over_present(self.mlp((joint * present.unsqueeze(2)).flatten(1)), present)

    def __repr__(self) -> str:
        return format_repr(
            self, self.widths, self.num_outputs, hidden_channels=self.hidden_channels
        )
