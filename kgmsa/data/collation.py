"""Convert a disjoint union of graphs to a PyG ``Batch``, and transform whole batches.

PyG has no public constructor for a ``Batch`` of concatenated tensors, so this module sets the
attributes that ``Batch.from_data_list`` sets. Tests compare the two.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, HeteroData
from torch_geometric.data.storage import BaseStorage, EdgeStorage, NodeStorage, recursive_apply
from torch_geometric.transforms import Compose
from torch_geometric.utils import select

from kgmsa.errors import ConfigError
from kgmsa.schema import EdgeType

Transform = Callable[[HeteroData], HeteroData]

# Copying it is faster than the constructor, which defines a metaclass in each call.
_EMPTY_BATCH = Batch(_base_cls=HeteroData)
# The entries of a node storage that do not have one row per node.
_BATCH_KEYS = frozenset({"num_nodes", "batch", "ptr"})


def create_empty_batch() -> Batch:
    """Return a heterogeneous ``Batch`` without attributes."""
    return copy.copy(_EMPTY_BATCH)


def initialize_storage(storage: BaseStorage, attributes: Mapping[str, Any]) -> None:
    """Set the attributes of a new storage, which has no cache for ``update`` to invalidate."""
    storage._mapping.update(attributes)


def set_slices(batch: Batch, graph_count: int, edge_offsets: Mapping[EdgeType, np.ndarray]) -> None:
    """Record each graph's slice of every attribute, which ``to_data_list`` requires.

    Args:
        batch: A disjoint union of graphs, with a ``ptr`` for each node type.
        graph_count: The number of graphs.
        edge_offsets: The index of each graph's first edge, ``[graph_count + 1]``, by edge type.
    """
    slices: dict[Any, Any] = {}
    increments: dict[Any, Any] = {}
    node_offsets, zeros = {}, torch.from_numpy(np.zeros(graph_count, np.int64))
    for node_type, nodes in batch.node_items():
        ptr = nodes["ptr"]
        offsets = node_offsets[node_type] = ptr.numpy()
        nodes._num_nodes = (offsets[1:] - offsets[:-1]).tolist()
        slices[node_type] = {key: ptr for key in nodes if key not in _BATCH_KEYS}
        increments[node_type] = dict.fromkeys(slices[node_type], zeros)
    for edge_type, edges in batch.edge_items():
        first_nodes = np.array([node_offsets[node_type][:-1] for node_type in edge_type[::2]])
        index_increments = torch.from_numpy(first_nodes.T[:, :, None])
        slices[edge_type] = dict.fromkeys(edges, torch.from_numpy(edge_offsets[edge_type]))
        increments[edge_type] = {
            key: index_increments if "index" in key else zeros for key in edges
        }
    attributes = batch.stores[0]
    attributes._num_graphs = graph_count
    attributes._slice_dict, attributes._inc_dict = slices, increments
    _set_graph_slices(attributes, attributes)


def set_graph_attributes(batch: Batch, values: Mapping[str, Any]) -> None:
    """Set attributes that have one entry per graph, so that ``to_data_list`` includes them."""
    attributes = batch.stores[0]
    attributes.update(values)
    _set_graph_slices(attributes, values)


def _set_graph_slices(attributes: BaseStorage, keys: Iterable[str]) -> None:
    offsets = torch.from_numpy(np.arange(attributes._num_graphs + 1))
    for key in keys:
        attributes._slice_dict[key], attributes._inc_dict[key] = offsets, None


def collate_graphs(graphs: Sequence[HeteroData]) -> Batch:
    """Collate separate graphs with ``Batch.from_data_list``."""
    batch = Batch.from_data_list(graphs)
    # PyG omits a node type that has only num_nodes, and its to_data_list then raises KeyError.
    for node_type in batch.node_types:
        batch._slice_dict.setdefault(node_type, {})
    return batch


def apply_to_all_tensors(batch: Batch, function: Callable[[Any], Any]) -> None:
    """Like ``batch.apply``, but include the slices and increments."""
    attributes = batch.apply(function).stores[0]
    attributes._slice_dict = recursive_apply(attributes._slice_dict, function)
    attributes._inc_dict = recursive_apply(attributes._inc_dict, function)


def supports_batches(transform: Transform) -> bool:
    """Return whether ``transform``, or each one in a ``Compose``, sets ``supports_batches``."""
    if type(transform) is Compose:
        return all(map(supports_batches, cast(Compose, transform).transforms))
    return bool(getattr(transform, "supports_batches", False))


def transform_batch(batch: Batch, transform: Transform) -> Batch:
    """Apply a transform that supports batches, and recompute the result's slices."""
    graph_count = batch.num_graphs
    batch = transform(batch)
    if not isinstance(batch, Batch):
        raise _create_error(f"return the Batch, not {type(batch).__name__}")
    _check_lengths(batch.stores[0], graph_count, "graph")
    for node_type, nodes in batch.node_items():
        _update_node_offsets(node_type, nodes, graph_count)
    edge_offsets = {
        edge_type: _group_edges_by_graph(batch, edge_type, edges)
        for edge_type, edges in batch.edge_items()
    }
    set_slices(batch, graph_count, edge_offsets)
    return batch


def _update_node_offsets(node_type: str, nodes: NodeStorage, graph_count: int) -> None:
    if "batch" not in nodes and "ptr" in nodes:
        nodes.batch = torch.repeat_interleave(nodes.ptr.diff())
    graph_indices = nodes["batch"].numpy() if "batch" in nodes else None
    if graph_indices is not None:
        offsets = graph_indices.searchsorted(np.arange(graph_count + 1))
        if _is_sorted(graph_indices) and offsets[-1] - offsets[0] == nodes.num_nodes:
            nodes.update({"ptr": torch.from_numpy(offsets), "num_nodes": len(graph_indices)})
            _check_lengths(nodes, len(graph_indices), f"{node_type!r} node")
            return
    raise _create_error(
        f"set data[{node_type!r}].batch to the graph index of each node, in ascending order"
    )


def _group_edges_by_graph(batch: Batch, edge_type: EdgeType, edges: EdgeStorage) -> np.ndarray:
    """Sort the edges by graph, stably and in place, and return each graph's offset."""
    source_graphs, target_graphs = (
        batch.get_node_store(node_type)["batch"].numpy()[indices]
        for node_type, indices in zip(edge_type[::2], edges.edge_index.numpy(), strict=True)
    )
    if not np.array_equal(source_graphs, target_graphs):
        raise _create_error(f"not add {edge_type} edges between different graphs")
    _check_lengths(edges, len(source_graphs), f"{edge_type} edge")
    if not _is_sorted(source_graphs):
        order = source_graphs.argsort(kind="stable")
        source_graphs = source_graphs[order]
        for key, value in edges.items():
            dim = batch.__cat_dim__(key, value, edges)
            edges[key] = select(value, torch.from_numpy(order), dim)
    return source_graphs.searchsorted(np.arange(batch.num_graphs + 1))


def _check_lengths(storage: BaseStorage, expected_length: int, element: str) -> None:
    for key, value in storage.items():
        if isinstance(storage, NodeStorage) and key in _BATCH_KEYS:
            continue
        if isinstance(value, Tensor | np.ndarray):
            is_index = isinstance(storage, EdgeStorage) and "index" in key
            lengths = value.shape[-1:] if is_index else value.shape[:1]
        else:
            lengths = (len(value),) if isinstance(value, list | tuple) else ()
        if lengths != (expected_length,):
            raise _create_error(f"give the attribute {key!r} one entry per {element}")


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[:-1] <= values[1:]).all())


def _create_error(requirement: str) -> ConfigError:
    return ConfigError(f"a transform with supports_batches=True must {requirement}")
