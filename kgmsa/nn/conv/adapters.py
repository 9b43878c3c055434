"""Adapters that let a model use PyG's built-in convolutions."""

import inspect
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch_geometric.data.storage import EdgeStorage

from kgmsa.nn.edges import Edges, Relation, as_edge_index
from kgmsa.nn.module_utils import format_repr, reset_children
from kgmsa.schema import EdgeType

EdgeTensors = Mapping[EdgeType, Tensor]


def convolve(
    layer: nn.Module,
    x: Tensor | tuple[Tensor, Tensor],
    edge_index: Tensor,
    edge_weight: Tensor,
    edge_type: Tensor | None = None,
) -> Tensor:
    """Call a graph convolution, passing the edge weights and types if its ``forward`` names them.

    Args:
        layer: The convolution.
        x: Node features, ``[N, C]``, or the source and target features of a bipartite graph.
        edge_index: The edges, ``[2, E]``.
        edge_weight: Edge weights ``[E]``, passed as ``edge_weight``, or else as ``edge_attr``
            of shape ``[E, 1]``.
        edge_type: The relation index of each edge, ``[E]``.

    Returns:
        The output of ``layer``.
    """
    parameters, arguments = inspect.signature(layer.forward).parameters, {}
    if "edge_weight" in parameters:
        arguments["edge_weight"] = edge_weight
    elif "edge_attr" in parameters:
        arguments["edge_attr"] = edge_weight.unsqueeze(1)
    if "edge_type" in parameters and edge_type is not None:
        arguments["edge_type"] = edge_type
    return layer(x, edge_index, **arguments)


def convolve_hetero(
    layer: nn.Module,
    x_dict: Mapping[str, Tensor],
    edge_index_dict: EdgeTensors,
    edge_weight_dict: EdgeTensors,
) -> dict[str, Tensor]:
    """Call a heterogeneous convolution, passing ``edge_weight_dict`` if its ``forward`` names it.

    The result omits the node types for which ``layer`` returns ``None``.
    """
    takes_weights = "edge_weight_dict" in inspect.signature(layer.forward).parameters
    arguments = {"edge_weight_dict": edge_weight_dict} if takes_weights else {}
    out = layer(dict(x_dict), dict(edge_index_dict), **arguments)
    return {node_type: x for node_type, x in out.items() if x is not None}


def get_edge_weight(edges: EdgeStorage) -> Tensor:
    """Return the ``edge_weight`` of one edge type, ``[E]``; ones if it has none."""
    if "edge_weight" in edges:
        return edges.edge_weight
    return torch.ones_like(edges.edge_index[0], dtype=torch.float32)


def convolve_as_homogeneous(
    layer: nn.Module,
    x_dict: Mapping[str, Tensor],
    edge_index_dict: EdgeTensors,
    edge_weight_dict: EdgeTensors,
) -> Tensor:
    """Concatenate the node types and the edge types, and apply :func:`convolve`.

    An edge's ``edge_type`` is the index of its type in ``edge_index_dict``.
    """
    offsets = dict(zip(x_dict, accumulate(map(len, x_dict.values()), initial=0), strict=False))
    items = edge_index_dict.items()
    sources = torch.cat([edge_index[0] + offsets[source] for (source, _, _), edge_index in items])
    targets = torch.cat([edge_index[1] + offsets[target] for (_, _, target), edge_index in items])
    edge_type = None
    if "edge_type" in inspect.signature(layer.forward).parameters:
        edge_type = torch.cat(
            [torch.full_like(edge_index[0], index) for index, (_, edge_index) in enumerate(items)]
        )
    return convolve(
        layer,
        torch.cat(list(x_dict.values())),
        torch.stack([sources, targets]),
        torch.cat([edge_weight_dict[key] for key in edge_index_dict]),
        edge_type,
    )


class RelationalConv(nn.Module):
    """Applies a convolution that takes ``edge_type``, like ``RGCNConv``, to a heterogeneous graph.

    Args:
        conv: The convolution.
    """

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(
        self,
        x_dict: Mapping[str, Tensor],
        edge_index_dict: EdgeTensors,
        edge_weight_dict: EdgeTensors,
    ) -> dict[str, Tensor]:
        """Return the new features ``[N_t, C]`` of each node type."""
        out = convolve_as_homogeneous(self.conv, x_dict, edge_index_dict, edge_weight_dict)
        return dict(zip(x_dict, out.split([len(x) for x in x_dict.values()]), strict=True))


class EdgeTypeConvs(nn.Module):
    """Sums one bipartite convolution per edge type. Each is called through :func:`convolve`.

    Args:
        convs: The convolution for each edge type.
    """

    def __init__(self, convs: Mapping[EdgeType, nn.Module]) -> None:
        super().__init__()
        self.edge_types = list(convs)
        self.convs = nn.ModuleList(convs.values())

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(
        self,
        x_dict: Mapping[str, Tensor],
        edge_index_dict: EdgeTensors,
        edge_weight_dict: EdgeTensors,
    ) -> dict[str, Tensor]:
        """Return the new features ``[N_t, C]`` of each target node type."""
        out: dict[str, Tensor] = {}
        for edge_type, conv in zip(self.edge_types, self.convs, strict=True):
            source, _, target = edge_type
            x_pair = x_dict[source], x_dict[target]
            update = convolve(conv, x_pair, edge_index_dict[edge_type], edge_weight_dict[edge_type])
            out[target] = out[target] + update if target in out else update
        return out


class RelationConvs(nn.Module):
    r"""A fusion layer with one bipartite convolution per relation and a residual connection.

    .. math::
        \mathbf{X}'_t = \mathbf{X}_t
        + \sum_s \operatorname{Conv}_{s,t}(\mathbf{X}_s, \mathbf{X}_t)

    Args:
        convs: The convolution for each ``(source, target)`` pair of modalities.
    """

    def __init__(self, convs: Mapping[Relation, nn.Module]) -> None:
        super().__init__()
        self.relations = list(convs)
        self.convs = nn.ModuleList(convs.values())

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(
        self, x: Mapping[str, Tensor], edges: Mapping[Relation, Edges]
    ) -> dict[str, Tensor]:
        """Run the forward pass.

        Args:
            x: Node features ``[N_m, C]`` for each modality.
            edges: The edges for each relation.

        Returns:
            Features ``[N_m, C]`` for each target modality.
        """
        out: dict[str, Tensor] = {}
        for (source, target), conv in zip(self.relations, self.convs, strict=True):
            update = conv(
                (x[source].float(), x[target].float()), as_edge_index(edges[source, target])
            )
            out[target] = out.get(target, x[target]) + update
        return out

    def __repr__(self) -> str:
        return format_repr(self, dict(zip(self.relations, self.convs, strict=True)))
