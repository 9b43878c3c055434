"""KD-MSA's encoder of audio and vision."""

from collections.abc import Callable

from torch import Tensor, nn

from kgmsa.nn.attention.transformer import TransformerLayer, mlp
from kgmsa.nn.backends.precision import cast_residual_stream
from kgmsa.nn.edges import Edges
from kgmsa.nn.kan.kan_linear import KANLinear
from kgmsa.nn.linear import NodeNorm, RowWiseSequential
from kgmsa.nn.module_utils import format_repr, reset_children
from kgmsa.nn.sequence.positions import PositionalProjection

#: Builds a feed-forward block from its input, hidden and output sizes.
Block = Callable[[int, int, int], nn.Module]


def kan_block(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Sequential:
    """Build two :class:`KANLinear` layers with a layer norm between them.

    The splines are zero far outside their grid, so the input should be normalized.

    Args:
        in_channels: The size of each input.
        hidden_channels: The size of the hidden layer.
        out_channels: The size of each output.

    Returns:
        A module that maps ``[*, in_channels]`` to ``[*, out_channels]``.
    """
    return RowWiseSequential(
        KANLinear(in_channels, hidden_channels),
        NodeNorm(hidden_channels),
        KANLinear(hidden_channels, out_channels),
    )


def kan_sized_mlp(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Sequential:
    """Build an :func:`mlp` with about the parameter count of the same :func:`kan_block`.

    Args:
        in_channels: The size of each input.
        hidden_channels: The hidden size of the KAN block to match; the MLP's is larger.
        out_channels: The size of each output.

    Returns:
        A module that maps ``[*, in_channels]`` to ``[*, out_channels]``.
    """
    parameters_per_edge = sum(parameter.numel() for parameter in KANLinear(1, 1).parameters())
    return mlp(in_channels, parameters_per_edge * hidden_channels, out_channels)


class KANEncoder(nn.Module):
    r"""The audio and vision encoder of `KD-MSA <https://doi.org/10.3390/sym17091401>`__ (eq. 3).

    It applies a :class:`PositionalProjection`, Transformer layers with a KAN as the feed-forward
    block, and a final layer norm. Each layer computes

    .. math::
        \mathbf{Z} = \mathbf{X} + \operatorname{Attention}(\operatorname{LN}(\mathbf{X})), \quad
        \mathbf{X}' = \mathbf{Z} + \operatorname{KAN}(\operatorname{LN}(\mathbf{Z}))

    Args:
        in_channels: The size of each input.
        channels: The size of each output.
        hidden_channels: The hidden size of each feed-forward block.
        num_layers: The number of layers.
        heads: The number of attention heads.
        dropout: The dropout probability of each block's output.
        block: Builds a feed-forward block from its input, hidden and output sizes.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int = 128,
        hidden_channels: int = 64,
        num_layers: int = 4,
        heads: int = 8,
        dropout: float = 0.0,
        block: Block = kan_block,
    ) -> None:
        super().__init__()
        self.in_channels, self.channels = in_channels, channels
        self.hidden_channels, self.heads = hidden_channels, heads
        self.projection = PositionalProjection(in_channels, channels)
        self.projection.register_forward_hook(cast_residual_stream)
        self.layers = nn.ModuleList(
            TransformerLayer(channels, heads, dropout, block(channels, hidden_channels, channels))
            for _ in range(num_layers)
        )
        self.norm = NodeNorm(channels)

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(self, x: Tensor, pos: Tensor, edge_index: Edges) -> Tensor:
        """Run the forward pass.

        Args:
            x: Node features, ``[N, in_channels]``.
            pos: The position of each node in its sequence, ``[N]``.
            edge_index: The attention edges, ``[2, E]`` or :class:`CompleteEdges`.

        Returns:
            The encoded features, ``[N, channels]``.
        """
        x = self.projection(x, pos)
        for layer in self.layers:
            x = layer(x, edge_index)
        return self.norm(x)

    def __repr__(self) -> str:
        return format_repr(
            self,
            self.in_channels,
            self.channels,
            hidden_channels=self.hidden_channels,
            num_layers=len(self.layers),
            heads=self.heads,
        )
