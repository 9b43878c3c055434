"""Multi-head attention as a graph operator."""

from typing import Any

from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

from kgmsa.errors import ConfigError
from kgmsa.nn.backends.linear import apply_projections
from kgmsa.nn.edges import CompleteEdges, Edges, as_edge_index
from kgmsa.nn.linear import NodeLinear
from kgmsa.nn.module_utils import format_repr, reset_children


class Attention(MessagePassing):
    r"""Multi-head scaled dot-product attention from each target node to its source neighbors.

    It is the attention operator of `MMKT <https://doi.org/10.3390/app15179815>`__ (eq. 3-5)
    and `KD-MSA <https://doi.org/10.3390/sym17091401>`__ (eq. 6-8).

    .. math::
        \mathbf{x}'_i = \mathbf{W}_o \Vert_h \sum_{j \in \mathcal{N}(i)}
        \operatorname{softmax}_j \Bigl( \frac{\mathbf{q}_i^h \cdot \mathbf{k}_j^h}{\sqrt{d}} \Bigr)
        \mathbf{v}_j^h

    It uses message passing for an ``edge_index`` tensor, and an equivalent fused kernel for
    :class:`CompleteEdges`. The output is zero for a node without neighbors.

    Args:
        channels: The size of each input and output.
        heads: The number of heads; it must divide ``channels``.
        dropout: The dropout probability of the output. Dropout on the attention weights would
            disable the fused CPU kernel.
        project_targets: If ``False``, omit the query and output projections, so that the caller
            can share them among several sources.

    Raises:
        ConfigError: If ``heads`` does not divide ``channels``.
    """

    def __init__(
        self, channels: int, heads: int = 8, dropout: float = 0.0, project_targets: bool = True
    ) -> None:
        super().__init__(aggr="sum", node_dim=0)
        if channels % heads:
            raise ConfigError(
                f"{heads} attention heads do not divide channels={channels}; "
                f"set heads to a divisor of {channels}"
            )
        self.heads, self.head_width = heads, channels // heads
        target_projection = NodeLinear if project_targets else nn.Identity
        self.lin_query = target_projection(channels, channels)
        # Softmax cancels a key bias, and an output bias would be nonzero for isolated nodes.
        self.lin_key = NodeLinear(channels, channels, bias=False)
        self.lin_value = NodeLinear(channels, channels)
        self.lin_out = target_projection(channels, channels, bias=False)
        self.dropout = nn.Dropout(dropout)

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Edges,
        return_attention_weights: bool = False,
    ) -> Any:
        """Run the forward pass.

        Args:
            x: Node features ``[N, channels]``, or a tuple of source features ``[S, channels]``
                and target features ``[N, channels]``.
            edge_index: Edges from source to target nodes, ``[2, E]`` or :class:`CompleteEdges`.
            return_attention_weights: Whether to also return the attention weights.

        Returns:
            The output ``[N, channels]``. With ``return_attention_weights``, the tuple
            ``(output, (edge_index, weights))``, where ``weights`` is ``[E, heads]``.
        """
        source, target = (x, x) if isinstance(x, Tensor) else x
        query, key, value = self._project_heads(source, target)

        if isinstance(edge_index, CompleteEdges) and not return_attention_weights:
            return self._combine_heads(edge_index.attend(query, key, value))

        edge_index = as_edge_index(edge_index)
        size = (len(source), len(target))
        alpha = self.edge_updater(edge_index, query=query.float(), key=key.float(), size=size)
        out = self.propagate(edge_index, value=value, alpha=alpha, size=size)
        out = self._combine_heads(out.to(value.dtype))
        return (out, (edge_index, alpha)) if return_attention_weights else out

    def edge_update(self, query_i: Tensor, key_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        """Compute the attention weights, ``[E, heads]``.

        :meta private:
        """
        logits = (query_i * key_j).sum(dim=-1) * query_i.size(-1) ** -0.5
        return softmax(logits, index, num_nodes=size_i)

    def message(self, value_j: Tensor, alpha: Tensor) -> Tensor:
        """Scale each source value by its attention weight.

        :meta private:
        """
        return alpha.unsqueeze(-1) * value_j

    def _project_heads(self, source: Tensor, target: Tensor) -> list[Tensor]:
        """Return the queries, keys and values, each ``[nodes, heads, head_width]``."""
        projections = apply_projections(
            (self.lin_query, target), (self.lin_key, source), (self.lin_value, source)
        )
        return [x.unflatten(1, (self.heads, -1)) for x in projections]

    def _combine_heads(self, out: Tensor) -> Tensor:
        return self.dropout(self.lin_out(out.flatten(1)))

    def __repr__(self) -> str:
        return format_repr(self, self.heads * self.head_width, heads=self.heads)
