import pytest
import torch
from torch_geometric.explain import Explainer, GNNExplainer

from kgmsa.explanations import ExplainerAdapter
from kgmsa.schema import EVOKED_BY, EVOKES, Task, attention_edges
from kgmsa.testing import toy_graphs, toy_model

SMALL_SETTINGS = {"channels": 16, "heads": 2}
MODELS = {
    "mmkt": ("mmkt", SMALL_SETTINGS),
    "pyg layers": ("mmkt", SMALL_SETTINGS | {"knowledge": "GATv2Conv", "fusion": "SAGEConv"}),
    "kd-msa": ("kd-msa", SMALL_SETTINGS | {"layers": 1, "kan_channels": 4, "fusion_channels": 16}),
}


@pytest.fixture(scope="module")
def graphs_by_id():
    return {graph.sample_id: graph for graph in toy_graphs()}


def create_explainer(adapter, **options):
    algorithm = GNNExplainer(epochs=2)
    return Explainer(adapter, algorithm, "model", adapter.model_config, **options)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("sample_id", ["one word, one frame", "no match", "emoji only", "empty"])
def test_masks_are_learned_with_empty_node_types(graphs_by_id, name, sample_id):
    model, graph = toy_model(*MODELS[name], task=Task(("no", "yes"))), graphs_by_id[sample_id]
    expected_scores, edge_types = model(graph).scores, set(graph.edge_types)
    adapter = ExplainerAdapter(model, graph)
    mask_options = {"node_mask_type": "object"}
    if adapter.edge_index_dict:
        mask_options["edge_mask_type"] = "object"
    explanation = create_explainer(adapter, **mask_options)(adapter.x_dict, adapter.edge_index_dict)

    torch.testing.assert_close(explanation.prediction, expected_scores)
    assert explanation["token"].node_mask.all()
    # GNNExplainer zeroes the mask of every edge that got no gradient.
    assert all(
        explanation[edge_type].edge_mask.gt(0).any() for edge_type in adapter.edge_index_dict
    )
    assert model(graph).scores.equal(expected_scores) and set(graph.edge_types) == edge_types
    assert all(
        parameter.grad is None and parameter.requires_grad for parameter in model.parameters()
    )


def test_pyg_extracts_explanation_subgraph(graphs_by_id):
    adapter = ExplainerAdapter(
        toy_model("mmkt", SMALL_SETTINGS), graphs_by_id["one word, one frame"]
    )
    threshold_config = {"threshold_type": "topk", "value": 2}
    explainer = create_explainer(
        adapter, edge_mask_type="object", threshold_config=threshold_config
    )
    explanation = explainer(
        adapter.x_dict, adapter.edge_index_dict, num_nodes_dict=adapter.num_nodes_dict
    )
    subgraph = explanation.get_explanation_subgraph()
    assert subgraph[attention_edges("audio", "audio_summary")].num_edges == 2


def test_adapter_exposes_only_used_edge_types(graphs_by_id):
    graph = graphs_by_id["one word, one frame"]
    mmkt_edge_types, kd_msa_edge_types = (
        set(ExplainerAdapter(toy_model(*MODELS[name]), graph).edge_index_dict)
        for name in ("mmkt", "kd-msa")
    )
    assert mmkt_edge_types > {
        *EVOKES.values(),
        *EVOKED_BY.values(),
        attention_edges("audio", "audio_summary"),
    }
    assert attention_edges("audio_summary", "text_summary") in mmkt_edge_types
    pairs = ("audio", "token"), ("token", "audio"), ("audio", "audio")
    assert kd_msa_edge_types == {attention_edges(*pair) for pair in pairs}


def test_edge_mask_equals_scaling_edge_weights(graphs_by_id):
    model, graph, edge_type = (
        toy_model("mmkt", SMALL_SETTINGS),
        graphs_by_id["long"].clone(),
        EVOKED_BY["intensity"],
    )
    adapter = ExplainerAdapter(model, graph)
    mask = torch.rand(graph[edge_type].num_edges)
    masked_scores = create_explainer(adapter, edge_mask_type="object").get_masked_prediction(
        adapter.x_dict, adapter.edge_index_dict, edge_mask={edge_type: mask}
    )
    assert not torch.allclose(masked_scores, model(graph).scores)
    graph[edge_type].edge_weight *= mask
    torch.testing.assert_close(masked_scores, model(graph).scores)
