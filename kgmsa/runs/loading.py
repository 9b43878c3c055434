"""Load batches onto a device, with prefetching for GPUs."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch_geometric.data import Batch

from kgmsa.data import GraphDataset, GraphLoader
from kgmsa.data.dataset import LazyGraphs
from kgmsa.models.wiring import to_device

T = TypeVar("T")


def load_batches(
    dataset: GraphDataset, batch_indices: Iterable[np.ndarray], device: torch.device
) -> Iterator[Batch]:
    """Yield one batch without labels per index array. For CUDA, prefetch and pin the next one."""
    is_cuda = device.type == "cuda"
    loader = GraphLoader(
        dataset,
        batch_sampler=batch_indices,
        collate_fn=LazyGraphs.collate,
        pin_memory=is_cuda,
        generator=torch.Generator(),  # otherwise the loader draws a seed from the global RNG
    )
    batches = iter(loader)

    def load_next_batch() -> Batch | None:
        # A new thread would otherwise create a CUDA context on the first GPU.
        with torch.cuda.device(device):
            return next(batches, None)

    # DataLoader prefetches only in worker processes, and receiving a batch from one takes about
    # as long as building it.
    host_batches = prefetch(load_next_batch) if is_cuda else batches
    return (to_device(batch, device) for batch in host_batches)


def prefetch(load_next: Callable[[], T | None]) -> Iterator[T]:
    """Yield the results of ``load_next`` until ``None``, prefetched in a background thread."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(load_next)
        while (result := future.result()) is not None:
            future = executor.submit(load_next)
            yield result
