"""KD-MSA's fusion layer."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

from torch import Tensor, nn

from kgmsa.nn.attention.multi_head import Attention
from kgmsa.nn.attention.transformer import mlp
from kgmsa.nn.backends.streams import run_branches
from kgmsa.nn.edges import Edges, Relation, has_neighbors
from kgmsa.nn.linear import NodeNorm
from kgmsa.nn.module_utils import format_repr, reset_children


class ModalityGuidedFusion(nn.Module):
    r"""The cross-modal fusion layer of `KD-MSA <https://doi.org/10.3390/sym17091401>`__ (eq. 6-8).

    Each modality :math:`m` has a branch that applies cross-attention to the other modalities.

    .. math::
        \mathbf{H}'_m = \operatorname{LN}\bigl(\mathbf{H}_m + \operatorname{mean}_{n}
        \operatorname{CA}(\mathbf{H}_m, \mathbf{H}_n)\bigr), \quad
        \tilde{\mathbf{H}}_m = \operatorname{LN}\bigl(\mathbf{H}'_m
        + \operatorname{FFN}(\mathbf{H}'_m)\bigr)

    The mean is over the source modalities with an edge to the node, and is zero if there are none.

    Args:
        channels: The size of each input and output.
        modalities: The target modalities, one per branch.
        relations: The ``(source, target)`` pairs of modalities.
        heads: The number of attention heads.
        dropout: The dropout probability of each block's output.
    """

    def __init__(
        self,
        channels: int,
        modalities: Sequence[str],
        relations: Sequence[Relation],
        heads: int = 8,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.channels, self.heads = channels, heads
        self.branches = nn.ModuleDict()
        for modality in modalities:
            sources = [source for source, target in relations if target == modality]
            self.branches[modality] = _ModalityBranch(channels, modality, sources, heads, dropout)

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(
        self, x: Mapping[str, Tensor], edges: Mapping[Relation, Edges]
    ) -> dict[str, Tensor]:
        """Run the forward pass.

        Args:
            x: Node features ``[N_m, channels]`` for each modality.
            edges: The edges for each relation.

        Returns:
            Features ``[N_m, channels]`` for each of ``modalities``.
        """
        return run_branches(lambda modality: self.branches[modality](x, edges), self.branches)

    def __repr__(self) -> str:
        return format_repr(self, self.channels, modalities=list(self.branches), heads=self.heads)


class _ModalityBranch(nn.Module):
    def __init__(
        self, channels: int, modality: str, sources: Sequence[str], heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.modality = modality
        self.attentions = nn.ModuleDict({source: Attention(channels, heads) for source in sources})
        self.attention_norm = NodeNorm(channels)
        self.feed_forward = mlp(channels, 2 * channels, channels)
        self.feed_forward_norm = NodeNorm(channels)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Mapping[str, Tensor], edges: Mapping[Relation, Edges]) -> Tensor:
        out = x[self.modality]
        if self.attentions:
            updates, neighbor_masks = [], []
            for source, attention in self.attentions.items():
                updates.append(attention((x[source], out), edges[source, self.modality]))
                neighbor_masks.append(has_neighbors(edges[source, self.modality], len(out)).to(out))
            source_counts = reduce(add, neighbor_masks).clamp(min=1).unsqueeze(1)
            out = out.addcdiv(self.dropout(reduce(add, updates)), source_counts)
        out = self.attention_norm(out)
        return self.feed_forward_norm(out + self.dropout(self.feed_forward(out)))
