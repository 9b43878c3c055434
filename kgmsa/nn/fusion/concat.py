"""Fusion without attention, for the MMKT-T ablation."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch_geometric.nn import SimpleConv

from kgmsa.nn.edges import Edges, Relation, as_edge_index
from kgmsa.nn.module_utils import format_repr, reset_children


class ConcatFusion(nn.Module):
    r"""Fusion by concatenation, for the MMKT-T ablation of `MMKT <https://doi.org/10.3390/app15179815>`__.

    Each target node is concatenated with the mean of its neighbors in each source modality
    :math:`s`, then projected.

    .. math::
        \mathbf{x}'_i = \mathbf{W} \bigl[\mathbf{x}_i; \Vert_s
        \operatorname{mean}_{j \in \mathcal{N}_s(i)} \mathbf{x}_j\bigr] + \mathbf{b}

    Args:
        channels: The size of each input and output.
        relations: The ``(source, target)`` pairs of modalities.
        dropout: The dropout probability of the output.
    """

    def __init__(self, channels: int, relations: Sequence[Relation], dropout: float = 0.0) -> None:
        super().__init__()
        self.channels = channels
        self.sources: dict[str, list[str]] = {}
        for source, target in relations:
            self.sources.setdefault(target, []).append(source)
        self.mean = SimpleConv(aggr="mean")
        self.lins = nn.ModuleDict(
            {
                target: nn.Linear((1 + len(sources)) * channels, channels)
                for target, sources in self.sources.items()
            }
        )
        self.dropout = nn.Dropout(dropout)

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
            Features ``[N_m, channels]`` for each target modality.
        """
        out = {}
        for target, sources in self.sources.items():
            means = [self.mean((x[s], x[target]), as_edge_index(edges[s, target])) for s in sources]
            out[target] = self.dropout(self.lins[target](torch.cat([x[target], *means], dim=1)))
        return out

    def __repr__(self) -> str:
        return format_repr(self, self.channels, num_relations=sum(map(len, self.sources.values())))
