"""PyG's heterogeneous and relational layers on the sample graphs."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import HANConv, HeteroConv, HGTConv, RGATConv, SAGEConv, to_hetero
from torch_geometric.transforms import BaseTransform, Compose

from kgmsa import Record, Store
from kgmsa.data import ConnectNodeTypes
from kgmsa.errors import DataError
from kgmsa.models import NodeEncoder
from kgmsa.schema import Task
from kgmsa.testing import check_model, toy_graphs, toy_model, toy_records
from kgmsa.testing.toys import create_toy_model_with_transforms

CHANNELS = 8


class AddTopics(BaseTransform):
    """Adds one node type with names, one with features, and edges between words."""

    def __init__(self):
        self.node_names = {"topic": ["film", "meal"]}

    def forward(self, data):
        data["topic"].id, data["topic"].num_nodes = torch.tensor([1]), 1
        data["speaker"].x = torch.ones(1, 5)
        data["word", "equals", "word"].edge_index = torch.arange(data["word"].num_nodes).repeat(
            2, 1
        )
        return data


class RecordingConv(nn.Module):
    def __init__(self, num_relations):
        super().__init__()
        self.num_relations = num_relations

    def forward(self, x, edge_index, edge_type):
        self.edge_type = edge_type
        return x


class SAGE(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(CHANNELS, CHANNELS)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


CONV_FACTORIES = {
    "HGTConv": lambda metadata: HGTConv(CHANNELS, CHANNELS, metadata, heads=2),
    "HANConv": lambda metadata: HANConv(CHANNELS, CHANNELS, metadata),
    "HeteroConv": lambda metadata: HeteroConv(
        {edge_type: SAGEConv(CHANNELS, CHANNELS) for edge_type in metadata[1]}
    ),
    "to_hetero": lambda metadata: to_hetero(SAGE(), metadata),
}


@pytest.fixture(scope="module")
def node_encoder(demo_store):
    return NodeEncoder.from_store(demo_store, CHANNELS)


@pytest.mark.parametrize("name", CONV_FACTORIES)
def test_pyg_layer_trains_on_samples_with_empty_node_types(name, node_encoder):
    conv = CONV_FACTORIES[name](node_encoder.metadata())
    dataset = toy_graphs(toy_records()[-6:], ConnectNodeTypes())
    for batch in *DataLoader(dataset, batch_size=5), Batch.from_data_list([dataset[3]]):
        out = conv(node_encoder(batch), batch.edge_index_dict)
        assert {key: x.shape for key, x in out.items()} == {
            key: (count, CHANNELS) for key, count in batch.num_nodes_dict.items()
        }
        conv.zero_grad()
        out["sample"].sum().backward()
        gradients = torch.cat([p.grad.flatten() for p in conv.parameters() if p.grad is not None])
        assert gradients.isfinite().all() and gradients.any()


def test_metadata_equals_that_of_the_dataset(demo_store, node_encoder):
    store = Store(demo_store)
    assert node_encoder.metadata() == store.dataset("train", ConnectNodeTypes())[0].metadata()
    transform = Compose([AddTopics(), ConnectNodeTypes()])
    graph = store.dataset("train", transform)[0]
    encoder = NodeEncoder.from_store(store, CHANNELS, transform=transform)
    assert encoder.metadata() == graph.metadata()
    assert list(encoder(graph)) == graph.node_types
    with pytest.raises(DataError, match=r"no edge type .*equals"):
        encoder.get_edge_index_dict(store.dataset("train", ConnectNodeTypes())[0])


def test_disabled_modalities_are_excluded(demo_store):
    encoder = NodeEncoder.from_store(demo_store, CHANNELS, modalities="audio")
    graph = toy_graphs(transform=ConnectNodeTypes())[0]
    conv = HGTConv(CHANNELS, CHANNELS, encoder.metadata())
    assert list(conv(encoder(graph), encoder.get_edge_index_dict(graph))) == ["audio", "sample"]


def test_example_graph_has_the_attributes_of_a_stored_graph():
    def describe_attributes(graph):
        return {
            (name, key): (value.dtype, value.dim()) if torch.is_tensor(value) else type(value)
            for name, storage in graph.to_dict().items()
            for key, value in storage.items()
            if key not in ("y", "y_unimodal")
        }

    example_graph = toy_model("concat").spec.create_example_graph()
    assert describe_attributes(example_graph) == describe_attributes(toy_graphs()[0])


@pytest.mark.parametrize("seed", range(4))
def test_transforming_a_batch_equals_collating_transformed_graphs(seed):
    dataset, rng = toy_graphs(), np.random.default_rng(seed)
    indices = rng.integers(len(dataset), size=1 + 5 * seed)
    actual = dataset.with_transform(ConnectNodeTypes()).batch(indices)
    expected = Batch.from_data_list([ConnectNodeTypes()(dataset[index]) for index in indices])
    assert actual.metadata() == expected.metadata()
    assert actual.num_nodes_dict == expected.num_nodes_dict
    for key in "edge_index", "batch", "ptr":
        torch.testing.assert_close(actual.collect(key), expected.collect(key))
    torch.testing.assert_close(
        actual[len(indices) - 1].edge_index_dict,
        ConnectNodeTypes()(dataset[indices[-1]]).edge_index_dict,
    )


def test_edge_count_is_linear_in_the_frame_count():
    audio = np.random.default_rng(0).random((20_000, 12))
    graph = toy_graphs([Record("long", "good", audio=audio)], ConnectNodeTypes())[0]
    assert graph.num_edges < 4 * 20_000 + 50
    edge_index = graph["audio", "adjacent_to", "audio"].edge_index
    assert edge_index[:, :4].tolist() == [[0, 1, 0, 2], [0, 0, 1, 1]]


@pytest.mark.parametrize("conv", ["SAGEConv", "RGCNConv"])
def test_hetero_gnn_satisfies_contract_with_other_convolutions(conv):
    settings = {"conv": conv, "layers": 1, "channels": CHANNELS}
    transforms = [f"{__name__}:AddTopics"]
    check_model("hetero-gnn", settings, ["text", "audio"], transforms, tasks=[Task()])


def test_knowledge_layer_gets_the_edge_types_including_those_of_transforms():
    model_with_transforms = create_toy_model_with_transforms(
        "mmkt", {"knowledge": RecordingConv}, transforms=[f"{__name__}:AddTopics"]
    )
    batch = toy_graphs(transform=model_with_transforms.transform).batch([0, 1])
    branch = model_with_transforms.model.knowledge
    model_with_transforms.model(batch)
    assert branch.layer.num_relations == 5
    expected = [batch[edge_type].num_edges for edge_type in branch.edge_types(batch)]
    assert branch.layer.edge_type.bincount().tolist() == expected


@pytest.mark.parametrize(
    "layer, relation_count", [("RGCNConv", 4), (RGATConv, 4), ("FiLMConv", 1)], ids=str
)
def test_relational_pyg_layer_runs_as_knowledge_layer(layer, relation_count):
    model = toy_model("mmkt", {"knowledge": layer})
    assert model.knowledge.layer.num_relations == relation_count
    assert model(toy_graphs().batch([0, 14, 16])).scores.isfinite().all()
