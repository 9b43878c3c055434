"""A Transformer layer over graph edges."""

import torch
from torch import Tensor, nn

from kgmsa.nn.attention.multi_head import Attention
from kgmsa.nn.edges import Edges
from kgmsa.nn.linear import NodeLinear, NodeNorm, RowWiseSequential
from kgmsa.nn.module_utils import format_repr, reset_children


def mlp(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Sequential:
    """Build two linear layers with a GELU between them.

    Args:
        in_channels: The size of each input.
        hidden_channels: The size of the hidden layer.
        out_channels: The size of each output.

    Returns:
        A module that maps ``[*, in_channels]`` to ``[*, out_channels]``.
    """
    hidden = NodeLinear(in_channels, hidden_channels)
    hidden.apply_gelu = True
    # State dict keys contain the layer index, so nn.Identity occupies the fused GELU's index.
    return RowWiseSequential(hidden, nn.Identity(), NodeLinear(hidden_channels, out_channels))


class TransformerLayer(nn.Module):
    r"""A pre-norm Transformer layer over graph edges.

    It is used in `MMKT <https://doi.org/10.3390/app15179815>`__ (eq. 2)
    and `KD-MSA <https://doi.org/10.3390/sym17091401>`__ (eq. 9-10).

    .. math::
        \mathbf{Z} = \mathbf{X} + \operatorname{Attention}(\operatorname{LN}(\mathbf{X})), \quad
        \mathbf{X}' = \mathbf{Z} + \operatorname{FFN}(\operatorname{LN}(\mathbf{Z}))

    Args:
        channels: The size of each input and output.
        heads: The number of attention heads.
        dropout: The dropout probability of each block's output.
        feed_forward: The feed-forward block. Defaults to an :func:`mlp` with ``2 * channels``
            hidden channels.
    """

    def __init__(
        self,
        channels: int,
        heads: int = 8,
        dropout: float = 0.0,
        feed_forward: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.attention_norm = NodeNorm(channels)
        self.attention = Attention(channels, heads, dropout)
        self.feed_forward_norm = NodeNorm(channels)
        self.feed_forward = feed_forward or mlp(channels, 2 * channels, channels)
        self.dropout = nn.Dropout(dropout)

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(self, x: Tensor, edge_index: Edges, context: Tensor | None = None) -> Tensor:
        """Run the forward pass.

        Args:
            x: Node features, ``[N, channels]``.
            edge_index: Edges into the nodes of ``x``, ``[2, E]`` or :class:`CompleteEdges`.
            context: Additional source nodes ``[S, channels]``, indexed from ``N``. They are not
                updated.

        Returns:
            The updated features, ``[N, channels]``.
        """
        source = self.attention_norm(x if context is None else torch.cat([x, context]))
        target = source if context is None else source[: len(x)]
        return self._update(x, source, target, edge_index)

    def _update(self, x: Tensor, source: Tensor, target: Tensor, edge_index: Edges) -> Tensor:
        """Apply both residual blocks to ``x``; ``source`` and ``target`` are already normalized."""
        x = x + self.attention((source, target), edge_index)
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))

    def __repr__(self) -> str:
        return format_repr(self, *self.attention_norm.normalized_shape, heads=self.attention.heads)
