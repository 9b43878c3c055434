import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DistributedSampler, Subset
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import BaseTransform, Compose

import kgmsa
from kgmsa.data import CrossModalEdges, GraphLoader, TemporalEdges
from kgmsa.data.checked_transform import CheckedTransform
from kgmsa.errors import ConfigError
from kgmsa.runs.loading import load_batches
from kgmsa.testing import toy_graphs
from tests.data.helpers import assert_equal_graphs
from tests.forkserver import get_forkserver_context


def assert_equal_batches(actual, expected):
    assert_equal_graphs(actual, expected)
    assert actual.num_graphs == len(actual) == len(expected)
    for graphs in zip(actual.to_data_list(), expected.to_data_list(), strict=True):
        assert_equal_graphs(*graphs)


def load_batch(dataset, indices):
    return next(iter(GraphLoader(dataset, batch_sampler=[indices])))


@pytest.mark.parametrize("seed", range(6))
def test_batch_equals_from_data_list(seed):
    rng, dataset = np.random.default_rng(seed), toy_graphs()
    dataset = dataset.without("audio", rng.random(len(dataset)) < seed / 5)
    if seed % 2:
        dataset = dataset[rng.permutation(len(dataset))]
    indices = rng.integers(len(dataset), size=1 + seed)
    expected = Batch.from_data_list([dataset[index] for index in indices])
    batch = load_batch(dataset, indices)
    assert_equal_batches(batch, expected)
    assert_equal_graphs(batch[len(batch) - 1], dataset[indices[-1]])
    assert [graph.sample_id for graph in batch[1:]] == batch.sample_id[1:]
    unlabeled = Batch.from_data_list(expected.to_data_list(), exclude_keys=["y", "y_unimodal"])
    assert_equal_batches(dataset.batch(indices), unlabeled)


@pytest.mark.parametrize(
    "convert",
    [
        copy.copy,
        copy.deepcopy,
        lambda batch: batch.clone(),
        lambda batch: batch.to("cpu"),
        lambda batch: batch.pin_memory(),
        lambda batch: pickle.loads(pickle.dumps(batch)),
    ],
)
def test_converted_batch_equals_from_data_list(convert, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # it requires a GPU
    dataset, indices = toy_graphs(), [-1, 3, -1]  # the last sample has no words, audio or vision
    expected = Batch.from_data_list([dataset[index] for index in indices])
    assert_equal_batches(convert(load_batch(dataset, indices)), expected)


def test_padding_samples_are_graphs_without_labels():
    dataset = toy_graphs()
    padded_dataset = dataset.with_padding(dataset.padding(3))
    graphs = load_batch(padded_dataset, [0, 18, 2]).to_data_list()
    for graph, index in zip(graphs, [0, 18, 2], strict=False):
        assert_equal_graphs(graph, dataset[index])
    assert [(graph.sample_id, graph.y.isnan().item()) for graph in graphs[3:]] == [("", True)] * 3
    assert_equal_batches(padded_dataset.batch(range(5)), dataset.batch(range(5)))


def test_batch_with_featureless_nodes_can_be_separated():
    dataset = toy_graphs(transform=CrossModalEdges())
    assert_equal_graphs(load_batch(dataset, [18, 1])[1], dataset[1])


def test_transform_is_applied_once_without_labels():
    dataset, has_labels = toy_graphs(), []
    dataset.transform = lambda graph: has_labels.append("y" in graph) or graph
    assert "y" in dataset[0] and "y" in load_batch(dataset, [0, 1])
    assert "y" in next(iter(DataLoader(dataset, 2)))
    assert has_labels == [False] * 5


class AddSampleNode(BaseTransform):
    """Adds one node per graph, with edges that a batch does not have in the order of its graphs."""

    supports_batches = True

    def __init__(self):
        self.call_count = 0

    def forward(self, data):
        self.call_count += 1
        tokens, is_batch = data["token"], isinstance(data, Batch)
        data["sample"].x = torch.ones(len(data) if is_batch else 1, 2)
        data["sample"].num_nodes = len(data["sample"].x)
        if is_batch:
            data["sample"].batch = torch.arange(len(data))
        sources = tokens.pos.argsort(descending=True, stable=True)
        targets = tokens.batch[sources] if is_batch else torch.zeros_like(sources)
        data["token", "in", "sample"].edge_index = torch.stack([sources, targets])
        data["token", "in", "sample"].edge_attr = tokens.id[sources, None]
        return data


class KeepEvenFrames(BaseTransform):
    supports_batches = True

    def forward(self, data):
        is_kept = data["audio"].pos % 2 == 0
        for key in {"x", "pos", "batch"} & set(data["audio"]):
            data["audio"][key] = data["audio"][key][is_kept]
        data["audio"].num_nodes = int(is_kept.sum())
        return data


@pytest.mark.parametrize(
    "wrap, expected_call_count",
    [
        (lambda transform: transform, 1),
        (lambda transform: Compose([KeepEvenFrames(), CheckedTransform("add", transform)]), 1),
        (lambda transform: Compose([TemporalEdges(), transform]), 4),
    ],
)
def test_batch_transform_equals_per_graph_transform(wrap, expected_call_count):
    transform, indices = AddSampleNode(), [18, 4, 15, 18]
    dataset = toy_graphs(transform=wrap(transform))
    batch = load_batch(dataset, indices)
    assert transform.call_count == expected_call_count
    assert_equal_batches(batch, Batch.from_data_list([dataset[index] for index in indices]))


@pytest.mark.parametrize(
    "key, attributes, message",
    [
        ("extra", {"num_nodes": 2}, r"set data\['extra'\].batch"),
        ("extra", {"batch": torch.tensor([1, 0])}, "ascending order"),
        ("extra", {"batch": torch.tensor([0, 2])}, "graph index of each node"),
        ("token", {"scale": 2.0}, "'scale' one entry per 'token' node"),
        (("token", "to", "token"), {"edge_index": torch.tensor([[0], [-1]])}, "different graphs"),
    ],
)
def test_invalid_batch_transform_is_rejected(key, attributes, message):
    def transform(batch):
        batch[key].update(attributes)
        return batch

    transform.supports_batches = True
    with pytest.raises(ConfigError, match=message):
        toy_graphs(transform=transform).batch([0, 1])


@pytest.mark.parametrize(
    "wrap", [lambda x: Subset(x, [5, 0, 18]), lambda x: ConcatDataset([x[:1], x[17:]])]
)
def test_wrapped_dataset_loads_as_with_pyg(wrap):
    dataset = wrap(toy_graphs())
    for batches in zip(GraphLoader(dataset, 2), DataLoader(dataset, 2), strict=True):
        assert_equal_batches(*batches)


def test_distributed_samplers_partition_the_dataset():
    dataset = toy_graphs()[:18]
    loaders = [
        GraphLoader(dataset, 4, sampler=DistributedSampler(dataset, 2, rank)) for rank in range(2)
    ]
    ids = [sample_id for loader in loaders for batch in loader for sample_id in batch.sample_id]
    assert ids != dataset.ids and sorted(ids) == sorted(dataset.ids)


@pytest.mark.parametrize(
    "start_method, transform", [("fork", None), ("forkserver", TemporalEdges())]
)
def test_worker_yields_equal_batches(start_method, transform, demo_store):
    dataset = kgmsa.Store(demo_store).dataset("valid", transform)[:6]
    # Like spawn, forkserver pickles the dataset.
    context = get_forkserver_context() if start_method == "forkserver" else start_method
    loader = GraphLoader(dataset, 4, num_workers=1, multiprocessing_context=context)
    for batches in zip(loader, DataLoader(dataset, 4), strict=True):
        assert_equal_batches(*batches)


def test_load_batches_omits_labels_and_preserves_global_rng():
    dataset, state = toy_graphs(), torch.get_rng_state()
    [batch] = load_batches(dataset, iter([np.array([2, 0])]), torch.device("cpu"))
    assert batch.sample_id == [dataset.ids[2], dataset.ids[0]] and "y" not in batch
    assert torch.get_rng_state().equal(state)
