"""MMKT's embedding of a sequence as a fixed number of summary tokens."""

import torch
from torch import Tensor, nn

from kgmsa.nn.attention.transformer import TransformerLayer
from kgmsa.nn.edges import Edges, concatenate_sources
from kgmsa.nn.module_utils import format_repr, reset_children
from kgmsa.nn.sequence.positions import PositionalProjection

_TOKEN_INIT_STD = 0.1


class TokenEmbedding(nn.Module):
    r"""The sequence embedding of `MMKT <https://doi.org/10.3390/app15179815>`__ (eq. 1).

    Learned summary tokens :math:`\mathbf{T}` attend to one another and to the projected sequence.

    .. math::
        \mathbf{H} = \operatorname{Transformer}\bigl(
        [\mathbf{T}; \operatorname{Projection}(\mathbf{X})]\bigr)_{1:K}

    Only the :math:`K` summary tokens are returned, so queries are computed only for them.

    Args:
        in_channels: The size of each input.
        channels: The size of each summary token.
        num_tokens: The number :math:`K` of summary tokens per sequence.
        heads: The number of attention heads.
        dropout: The dropout probability of each block's output.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int = 128,
        num_tokens: int = 8,
        heads: int = 8,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.projection = PositionalProjection(in_channels, channels)
        self.tokens = nn.Parameter(_TOKEN_INIT_STD * torch.randn(num_tokens, channels))
        self.layer = TransformerLayer(channels, heads, dropout)

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)
        nn.init.normal_(self.tokens, std=_TOKEN_INIT_STD)

    def forward(
        self, x: Tensor, pos: Tensor, num_sequences: int, among_tokens: Edges, from_sequence: Edges
    ) -> Tensor:
        """Run the forward pass.

        Args:
            x: The features of all sequences, ``[N, in_channels]``.
            pos: The position of each node in its sequence, ``[N]``.
            num_sequences: The number of sequences.
            among_tokens: Edges between summary tokens.
            from_sequence: Edges from the nodes of ``x`` to the summary tokens.

        Returns:
            The summary tokens, ``[num_sequences * num_tokens, channels]``.
        """
        tokens = self.tokens.repeat(num_sequences, 1)
        edges = concatenate_sources(among_tokens, from_sequence, len(tokens))
        return self.layer(tokens, edges, context=self.projection(x, pos))

    def __repr__(self) -> str:
        return format_repr(
            self,
            self.projection.lin.in_features,
            self.tokens.size(1),
            num_tokens=len(self.tokens),
            heads=self.layer.attention.heads,
        )
