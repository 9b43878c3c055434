"""MMKT's fusion layer."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from kgmsa.nn.attention.multi_head import Attention
from kgmsa.nn.edges import Edges, Relation
from kgmsa.nn.module_utils import format_repr, reset_children


class TextGuidance(nn.Module):
    r"""The text-guided cross-attention of `MMKT <https://doi.org/10.3390/app15179815>`__ (eq. 3-5).

    .. math::
        \Delta \mathbf{H} = \mathbf{W}_o (\alpha \mathbf{V}_a + \beta \mathbf{V}_v)

    :math:`\alpha` and :math:`\beta` are the attention weights of the text's queries over audio and
    vision. The source modalities share the query and output projections. A missing modality
    contributes zero.

    Args:
        channels: The size of each input and output.
        relations: The ``(source, target)`` pairs of modalities.
        heads: The number of attention heads.
        dropout: The dropout probability of the output.
    """

    def __init__(
        self, channels: int, relations: Sequence[Relation], heads: int = 8, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.channels, self.heads = channels, heads
        self.relations = tuple(relations)
        self.query = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, channels))
        self.source_norms = nn.ModuleList(nn.LayerNorm(channels) for _ in relations)
        self.attentions = nn.ModuleList(
            Attention(channels, heads, project_targets=False) for _ in relations
        )
        self.out = nn.Sequential(nn.Linear(channels, channels, bias=False), nn.Dropout(dropout))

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
            The update ``[N_m, channels]`` for each target modality, without a residual connection.
        """
        targets = dict.fromkeys(target for _, target in self.relations)
        queries = {target: self.query(x[target]) for target in targets}
        updates: dict[str, Tensor] = {}
        relation_layers = zip(self.relations, self.source_norms, self.attentions, strict=True)
        for (source, target), norm, attention in relation_layers:
            values = attention((norm(x[source]), queries[target]), edges[source, target])
            updates[target] = updates.get(target, 0) + values
        return {target: self.out(values) for target, values in updates.items()}

    def __repr__(self) -> str:
        return format_repr(self, self.channels, num_relations=len(self.relations), heads=self.heads)
