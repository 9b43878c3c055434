import pytest
import torch

from kgmsa import Record
from kgmsa.data import RelatedWords, SenticMoods, TemporalEdges
from kgmsa.errors import ConfigError
from kgmsa.schema import Task
from kgmsa.testing import toy_graphs, toy_model
from kgmsa.testing.toys import create_toy_model_with_transforms
from tests.small_models import check_small_model, get_small_settings


@pytest.mark.parametrize(
    "name, settings",
    [
        ("mmkt", {"knowledge": "GATv2Conv", "knowledge_options": {"heads": 2}}),
        ("mmkt", {"knowledge": "GCNConv", "readout": "SoftmaxAggregation"}),
        ("mmkt", {"knowledge": "torch_geometric.nn:SAGEConv"}),
        ("mmkt", {"knowledge": "attention", "fusion": "modality-guided"}),
        ("mmkt", {"fusion": "GATv2Conv"}),
        ("kd-msa", {"fusion": "TransformerConv", "readout": "max"}),
        ("kd-msa", {"fusion": "concat"}),
    ],
)
def test_resolved_layers_satisfy_contract(name, settings):
    check_small_model(name, settings, tasks=[Task()])


@pytest.mark.parametrize(
    "settings, expected_message",
    [
        ({"fusion": "GCNConv"}, "cannot use GCNConv as the fusion layer"),
        ({"knowledge": "GINConv"}, "GINConv requires the option.* 'nn'.*model.knowledge_options"),
        ({"fusion": "GINConv"}, "'nn'; set options in model.fusion_options$"),
        ({"readout_options": {"size": 1}}, "no option 'size'.*model.readout_options"),
        ({"knowledge": "HGTConv"}, "heterogeneous layer.*--model hetero-gnn"),
        ({"fusion": "HANConv"}, "--model hetero-gnn"),
        ({"fusion": "RGCNConv"}, "requires edge_type"),
        ({"readout": "torch_geometric.nn:GCNConv"}, "must be an Aggregation"),
        ({"knowledge": "RGCNConv", "knowledge_options": {"num_relations": 2}}, "4 edge types"),
        ({"readout": "Set2Set", "readout_options": {"processing_steps": 1}}, "must return shape"),
        ({"knowledge": "Linear"}, "unknown knowledge layer"),
        ({"knowledge": "no_such_module:Conv"}, "No module named 'no_such_module'"),
    ],
)
def test_incompatible_layer_raises_config_error(settings, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        toy_model("mmkt", settings)


@pytest.mark.parametrize(
    "conv, expected_message",
    [
        ("GINConv", "model.conv_options"),
        ("GCNConv", "bipartite"),
        ("HANConv", "depend on the other samples"),
    ],
)
def test_incompatible_hetero_conv_raises_config_error(conv, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        toy_model("hetero-gnn", {"conv": conv})


def test_exception_in_custom_layer_keeps_its_type():
    class FaultyConv(torch.nn.Module):
        def forward(self, x, edge_index):
            return {}["missing"]

    with pytest.raises(KeyError) as raised:
        toy_model("mmkt", {"knowledge": FaultyConv})
    assert raised.value.__notes__ == ["cannot use FaultyConv as the knowledge layer"]


def test_unknown_transform_option_raises_config_error():
    with pytest.raises(ConfigError, match="TemporalEdges has no option 'range'"):
        create_toy_model_with_transforms(transforms=[{"name": "temporal-edges", "range": 1}])


@pytest.mark.parametrize(
    "name, settings, transform",
    [
        ("kd-msa", {}, {"name": "temporal-edges", "reach": 1}),
        ("mmkt", {"knowledge": "attention"}, "moods"),
        ("mmkt", {}, "related-words"),
    ],
)
def test_edges_added_by_transforms_affect_scores(name, settings, transform):
    pytest.importorskip("senticnet")
    check_small_model(name, settings, transforms=[transform], tasks=[Task()])
    model_with_transforms = create_toy_model_with_transforms(
        name, get_small_settings(name, settings), transforms=[transform]
    )
    record = Record("a", "awful terrible horrible", audio=torch.randn(9, 12).numpy())
    batch = toy_graphs([record], model_with_transforms.transform).batch([0])
    original_scores = model_with_transforms.model(batch).scores
    for edge_store in batch.edge_stores[5:]:
        edge_store.edge_index = edge_store.edge_index[:, :0]
    assert not torch.allclose(model_with_transforms.model(batch).scores, original_scores)


def test_transforms_add_expected_nodes_and_edges():
    pytest.importorskip("senticnet")
    graph = toy_graphs([Record("a", "awful film, awful", audio=torch.ones(3, 12).numpy())])[0]
    temporal_edge_index = TemporalEdges(1)(graph)["audio", "attended_by", "audio"].edge_index
    assert temporal_edge_index.tolist() == [[0, 0, 1, 1, 1, 2, 2], [0, 1, 0, 1, 2, 1, 2]]
    assert RelatedWords()(graph)["related_to"].edge_index.tolist() == [[0, 2], [2, 0]]
    moods = SenticMoods()
    assert "joy" in moods.node_names["mood"] and len(moods.node_names["mood"]) < 30
    assert set(moods(graph)["word", "evokes", "mood"].edge_index[0].tolist()) == {0, 2}
