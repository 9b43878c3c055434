"""Time GraphLoader, GraphDataset.batch and PyG's DataLoader on the training split of stores."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from torch_geometric.loader import DataLoader

from benchmarks.reporting import format_table
from kgmsa import Store
from kgmsa.data import GraphLoader

BATCH_COUNT, REPEAT_COUNT = 20, 7


def time_loaders(dataset, batch_size):
    """Return each loader's minimum CPU time per batch, in milliseconds."""
    indices = np.random.default_rng(0).integers(len(dataset), size=(BATCH_COUNT, batch_size))
    loaders = {
        "GraphDataset.batch": partial(map, dataset.batch, indices),
        "GraphLoader": partial(GraphLoader, dataset, batch_sampler=indices.tolist()),
        "PyG's DataLoader": partial(DataLoader, dataset, batch_sampler=indices.tolist()),
    }
    milliseconds = dict.fromkeys(loaders, np.inf)
    for _ in range(REPEAT_COUNT):
        for name, create_loader in loaders.items():
            start = time.process_time()
            for _ in create_loader():
                pass
            elapsed = 1000 * (time.process_time() - start) / BATCH_COUNT
            milliseconds[name] = min(milliseconds[name], elapsed)
    return milliseconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", type=Path, nargs="+", metavar="STORE")
    parser.add_argument("--batch-size", type=int, default=32)
    args, rows = parser.parse_args(), []
    for store in map(Store, args.stores):
        milliseconds = time_loaders(store.dataset("train"), args.batch_size)
        rows.append([store.title, *(f"{value:.2f} ms" for value in milliseconds.values())])
    print(format_table(["Store", *milliseconds], rows))


if __name__ == "__main__":
    main()
