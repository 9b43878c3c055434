"""A ``DataLoader`` that slices mini-batches directly from a store's arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torch_geometric.data import Batch, HeteroData

from kgmsa.data.collation import apply_to_all_tensors, collate_graphs
from kgmsa.data.dataset import LazyGraphs

# A worker sends each tensor through its own shared memory file, and a batch has about 50 tensors.
# Up to this size, a copy through the pipe is faster.
_MAX_INLINE_BYTES = 2**18
_INLINE_DTYPES = torch.bool, torch.int64, torch.float32


class GraphLoader(DataLoader):
    """A data loader that merges sample graphs into mini-batches, with their labels.

    It yields the same ``Batch`` objects as PyG's ``DataLoader``, but slices them from the store's
    arrays without building each graph. A batch has ``y`` ``[batch_size]`` and ``y_unimodal``
    ``[batch_size, 3]``; both are floats, and NaN where unknown. A transform is applied once per
    batch if it has ``supports_batches = True``, and otherwise to each graph, which is slower.

    Args:
        dataset: A :class:`GraphDataset`, or a ``Subset`` of one. Any other dataset of graphs, such
            as a ``ConcatDataset``, is collated graph by graph.
        batch_size: The number of graphs per batch.
        shuffle: Whether to reshuffle the graphs in every epoch.
        num_workers: The number of worker processes, which share the memory-mapped arrays.
            With 0, batches are loaded in the calling process.
        **kwargs: Further arguments of ``torch.utils.data.DataLoader``, such as ``sampler``,
            ``drop_last`` and ``pin_memory``.

    Example:
        >>> loader = GraphLoader(store.dataset("train"), batch_size=32, shuffle=True)
        >>> next(iter(loader)).num_graphs
        32
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None = 1,
        shuffle: bool = False,
        num_workers: int = 0,
        **kwargs: Any,
    ) -> None:
        if batch_size is not None and kwargs.get("collate_fn") is None:
            kwargs["collate_fn"] = partial(_collate_with_labels, uses_workers=num_workers > 0)
        super().__init__(dataset, batch_size, shuffle, num_workers=num_workers, **kwargs)


def _collate_with_labels(graphs: Sequence[HeteroData], uses_workers: bool) -> Batch:
    batch = (
        graphs.collate_with_labels() if isinstance(graphs, LazyGraphs) else collate_graphs(graphs)
    )
    if uses_workers and get_worker_info() is not None and isinstance(batch, HeteroData):
        apply_to_all_tensors(batch, _inline_small_tensor)
    return batch


@dataclass(frozen=True)
class _InlineTensor:
    """An array that is pickled by value, and unpickled as a tensor."""

    array: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.array,)


def _inline_small_tensor(value: Any) -> Any:
    is_dense = type(value) is Tensor and value.layout == torch.strided
    if is_dense and value.dtype in _INLINE_DTYPES and value.nbytes <= _MAX_INLINE_BYTES:
        return _InlineTensor(value.numpy(force=True))
    return value
