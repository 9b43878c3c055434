"""Validate a transform's output for each graph, because collation would hide most errors."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch_geometric.data import HeteroData

from kgmsa.data.collation import Transform, supports_batches
from kgmsa.errors import ConfigError
from kgmsa.schema import EdgeType


class CheckedTransform:
    """Applies a transform, and validates each graph that it returns.

    Args:
        name: The transform's name in the config, for error messages.
        transform: The transform to apply.
    """

    def __init__(self, name: str, transform: Transform) -> None:
        self.name = name
        #: The name of each node ``id``, by added node type.
        self.node_names: Mapping[str, Sequence[str]] = getattr(transform, "node_names", {})
        #: The edge types that the transform has added so far.
        self.added_edge_types: set[EdgeType] = set()
        #: Whether the transform may be applied once to a whole batch.
        self.supports_batches = supports_batches(transform)
        self._transform = transform
        self._expected_types: set[str | EdgeType] | None = None

    def __call__(self, graph: HeteroData) -> HeteroData:
        """Return the transformed ``graph``, or raise ``ConfigError`` if it is invalid."""
        input_edge_types = set(graph.edge_types)
        try:
            graph = self._transform(graph)
        except Exception as error:
            error.add_note(f"the transform {self.name} failed")
            raise
        if message := self._find_error(graph):
            raise ConfigError(f"the transform {self.name} {message}")
        self.added_edge_types |= set(graph.edge_types) - input_edge_types
        return graph

    def _find_error(self, graph: HeteroData) -> str | None:
        """Return the error message for an invalid ``graph``, or ``None``."""
        if not isinstance(graph, HeteroData):
            return f"must return the graph, not {type(graph).__name__}"
        types = {*graph.node_types, *graph.edge_types}
        self._expected_types = self._expected_types or types | set(self.node_names)
        for graph_type in types ^ self._expected_types:
            return (
                f"must add the type {graph_type!r} to every graph; "
                "use an empty tensor where there are no elements"
            )
        for node_type, nodes in graph.node_items():
            names = self.node_names.get(node_type)
            if names is not None and not _is_in_range(nodes.get("id"), len(names)):
                return f"must set the id of each {node_type!r} node to an index into node_names"
            if not {"num_nodes", "x", "id"} & set(nodes):
                return (
                    f"adds node type {node_type!r} without num_nodes, x or id; check its spelling"
                )
            nodes.num_nodes = len(nodes.id) if "id" in nodes else nodes.num_nodes
        for edge_type, edges in graph.edge_items():
            node_counts = [
                graph[node_type].num_nodes if node_type in types else -1
                for node_type in edge_type[::2]
            ]
            edge_index = edges.get("edge_index")
            if not _is_edge_index(edge_index):
                return f"must set edge_index of {edge_type} to integers of shape [2, num_edges]"
            if not all(map(_is_in_range, edge_index, node_counts)):
                return (
                    f"adds {edge_type} edges with an out-of-range edge_index; "
                    "expected indices in [0, num_nodes) of existing node types"
                )
        return None


def _is_edge_index(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape[:-1] == (2,) and not value.is_floating_point()


def _is_in_range(indices: Tensor | None, count: int) -> bool:
    return indices is not None and count >= 0 and bool(((indices >= 0) & (indices < count)).all())
