"""Fusion by the outer product of one vector for each modality."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kgmsa.nn.linear import Float32Linear
from kgmsa.nn.module_utils import format_repr, reset_children


class TensorFusion(nn.Module):
    r"""The tensor fusion layer of TFN (Zadeh et al., 2017): a linear map of an outer product.

    .. math::
        \mathbf{h} = \mathcal{W} \cdot \bigotimes_m [\mathbf{z}_m; 1] + \mathbf{b}

    Appending 1 to each vector preserves the products that exclude its modality, so an all-zero
    modality does not zero the output.

    Args:
        widths: The feature size of each modality.
        out_channels: The size of each output.
    """

    def __init__(self, widths: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.lin = nn.Linear(math.prod(width + 1 for width in widths), out_channels)

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(self, vectors: Sequence[Tensor]) -> Tensor:
        """Run the forward pass.

        Args:
            vectors: Features ``[B, widths[m]]`` for each modality.

        Returns:
            The fused features, ``[B, out_channels]``.
        """
        extended = (pad(z, (0, 1), value=1.0) for z in vectors)
        return self.lin(reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), extended))

    def __repr__(self) -> str:
        return format_repr(self, self.widths, self.lin.out_features)


class LowRankFusion(nn.Module):
    r"""The low-rank fusion layer of LMF (Liu et al., 2018).

    It equals :class:`TensorFusion` with a low-rank weight tensor, which is never materialized.

    .. math::
        \mathbf{h} = \sum_{i=1}^{r} \bigodot_m \mathbf{W}_m^{(i)} [\mathbf{z}_m; 1] + \mathbf{b}

    Args:
        widths: The feature size of each modality.
        out_channels: The size of each output.
        rank: The rank :math:`r` of the weight tensor.
    """

    def __init__(self, widths: Sequence[int], out_channels: int, rank: int = 4) -> None:
        super().__init__()
        self.widths, self.rank = list(widths), rank
        self.factors = nn.ModuleList(Float32Linear(width, rank * out_channels) for width in widths)
        self.bias = nn.Parameter(torch.empty(out_channels))
        self._reset_biases()

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)
        self._reset_biases()

    def _reset_biases(self) -> None:
        # A factor's bias is its weight on the appended 1. With biases of 1, the initial product
        # approximates a sum; a product of small factors would have vanishing gradients.
        for factor in self.factors:
            nn.init.ones_(factor.get_parameter("bias"))
        nn.init.constant_(self.bias, -self.rank)

    def forward(self, vectors: Sequence[Tensor]) -> Tensor:
        """Run the forward pass.

        Args:
            vectors: Features ``[B, widths[m]]`` for each modality.

        Returns:
            The float32 fused features, ``[B, out_channels]``.
        """
        terms = (factor(z) for factor, z in zip(self.factors, vectors, strict=True))
        return reduce(torch.mul, terms).unflatten(1, (self.rank, -1)).sum(dim=1) + self.bias

    def __repr__(self) -> str:
        return format_repr(self, self.widths, len(self.bias), rank=self.rank)
