import pytest
import torch
import torch_geometric.typing

from kgmsa.nn import MaxPPMIConv
from tests.helpers import assert_same_value_and_gradient


def compute_reference_output(x, edge_index, weights, gamma, as_printed):
    rows = []
    for i in range(len(x)):
        edges = zip(edge_index.T.tolist(), weights, strict=True)
        messages = [w * x[i if as_printed else j] for (j, target), w in edges if target == i]
        neighbor_max = torch.stack(messages).max(dim=0).values if messages else x[i]
        rows.append(gamma * x[i] + (1 - gamma) * neighbor_max)
    return torch.stack(rows)


@pytest.mark.parametrize("as_printed", [False, True])
@pytest.mark.parametrize("all_negative", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_output_and_gradients_match_reference(seed, all_negative, as_printed):
    torch.manual_seed(seed)
    x = (-torch.rand(12, 5) - 0.1 if all_negative else torch.randn(12, 5)).requires_grad_()
    edge_index = (torch.rand(9, 9) < 0.3).nonzero().T  # the last three nodes are isolated
    weights = (torch.rand(edge_index.size(1)) + 0.1).requires_grad_()
    layer = MaxPPMIConv(gamma=0.3, as_printed=as_printed)
    expected = compute_reference_output(x, edge_index, weights, layer.gamma, as_printed)
    assert_same_value_and_gradient(
        layer(x, edge_index, weights), expected, [x, weights, layer.gamma]
    )


@pytest.mark.parametrize("node_count", [0, 3])
def test_graph_without_edges_is_unchanged(node_count):
    x = torch.randn(node_count, 4)
    assert MaxPPMIConv(gamma=0)(x, torch.zeros(2, 0, dtype=torch.long), torch.zeros(0)).equal(x)


class FakeCudaTensor(torch.Tensor):
    """PyG uses torch-scatter, or warns that it is missing, only for CUDA tensors."""

    is_cuda = True


def test_torch_scatter_matches_native_scatter(monkeypatch):
    torch_scatter = pytest.importorskip(
        "torch_scatter", reason="'make scatter' builds torch-scatter"
    )
    calls, original = [], torch_scatter.scatter
    monkeypatch.setattr(
        torch_scatter, "scatter", lambda *a, **k: calls.append(1) or original(*a, **k)
    )
    x, edge_index = torch.randn(12, 5, requires_grad=True), (torch.rand(9, 9) < 0.3).nonzero().T
    layer, weights = MaxPPMIConv(), torch.rand(edge_index.size(1)) + 0.1
    actual = layer(x.as_subclass(FakeCudaTensor), edge_index, weights).as_subclass(torch.Tensor)
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", False)
    assert_same_value_and_gradient(actual, layer(x, edge_index, weights), [x, layer.gamma])
    assert calls == [1]


@pytest.mark.filterwarnings("error")
def test_missing_torch_scatter_emits_no_warning(monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", False)
    layer, x = MaxPPMIConv(), torch.randn(9, 4, requires_grad=True)
    edges = torch.randint(7, (2, 20)), torch.rand(20)
    actual = layer(x.as_subclass(FakeCudaTensor), *edges).as_subclass(torch.Tensor)
    assert_same_value_and_gradient(actual, layer(x, *edges), [x])
