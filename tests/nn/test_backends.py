"""Each dispatcher's backends against the reference backend, and the switch between them."""

import runpy
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, linear
from torch.testing import assert_close

from kgmsa.nn import CompleteEdges, KANLinear, Layout, NodeLinear, mlp
from kgmsa.nn.backends import (
    attention,
    is_reference_backend,
    kan,
    onednn,
    use_reference_backend,
    varlen_attention,
)
from kgmsa.nn.conv import max_ppmi
from kgmsa.nn.padded_layout import PaddedLayout
from kgmsa.testing import toy_graphs
from kgmsa.training.objective import Objective
from tests.helpers import assert_same_value_and_gradient, emulate_varlen_attention
from tests.small_models import create_small_model


def enable_bf16(enabled=True):
    return torch.autocast("cpu", torch.bfloat16, enabled)


def run_both_backends(function, *inputs):
    return function(*inputs), use_reference_backend()(function)(*inputs)


def assert_close_by_norm(actual, expected, tolerance=0.02):
    assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()


@pytest.fixture
def mock_onednn(monkeypatch):
    """Replace the private operators, which need bfloat16 hardware, and list their calls."""

    def apply_linear(x, weight, bias, post_op, _scalars, _algorithm):
        operators.calls.append(post_op)
        out = linear(x, weight, None if bias is None else bias.bfloat16())
        return gelu(out) if post_op == "gelu" else out

    operators = SimpleNamespace(
        _is_mkldnn_bf16_supported=lambda: True,
        _reorder_linear_weight=torch.clone,
        _linear_pointwise=apply_linear,
        calls=[],
    )
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    monkeypatch.setattr(
        onednn, "is_onednn_available", cache(onednn.is_onednn_available.__wrapped__)
    )
    return operators


def test_reference_backend_nests_and_is_restored_after_an_exception():
    with pytest.raises(KeyError), use_reference_backend():
        with use_reference_backend(False):
            assert not is_reference_backend()
        assert is_reference_backend()
        raise KeyError
    assert not is_reference_backend()


def test_reference_backend_is_local_to_a_thread():
    with ThreadPoolExecutor(1) as executor:
        with use_reference_backend():
            assert not executor.submit(is_reference_backend).result()
        context = use_reference_backend()
        executor.submit(context.__enter__).result()
        assert executor.submit(is_reference_backend).result() and not is_reference_backend()


def test_compiled_function_follows_the_backend_without_graph_breaks():
    def scale_by_backend(x):
        return x * (2 if is_reference_backend() else 1)

    def enter_reference_backend(x):
        with use_reference_backend():
            x = scale_by_backend(x)
        return scale_by_backend(x)

    compiled, compiled_context = (
        torch.compile(function, fullgraph=True, backend="eager")
        for function in (scale_by_backend, enter_reference_backend)
    )
    x = torch.ones(())
    assert [*run_both_backends(compiled, x), compiled(x)] == [1, 2, 1]
    assert run_both_backends(compiled_context, x) == (2, 4)
    with use_reference_backend(), ThreadPoolExecutor(1) as executor:
        assert executor.submit(compiled, x).result() == 1
    assert not is_reference_backend()


@pytest.mark.parametrize("backend", ["bucketed", "varlen", "padded_layout", "edge_list"])
@pytest.mark.parametrize("seed", range(4))
def test_attention_backend_matches_reference(backend, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    # Both are unsorted; sample 0 has no keys, sample 5 no queries and sample 6 neither.
    keys, queries = Layout(rng.integers(1, 6, 40), 7), Layout(rng.integers(0, 5, 30), 7)
    inputs = [torch.randn(len(x), 2, 8, requires_grad=True) for x in (queries, keys, keys)]
    if backend == "varlen":
        monkeypatch.setattr(attention, "supports_varlen_attention", lambda *_: True)
        monkeypatch.setattr(varlen_attention, "varlen_attn", emulate_varlen_attention)
    if backend == "padded_layout":
        keys, queries = (PaddedLayout(x.counts, x.index, 50, False) for x in (keys, queries))
    edges = CompleteEdges(keys, queries)
    actual, expected = run_both_backends(edges.attend, *inputs)
    if backend == "edge_list":
        (query, key, value), (sources, targets) = inputs, edges.edge_index
        weights = ((query[targets] * key[sources]).sum(2, keepdim=True) / 8**0.5).exp()
        totals = torch.zeros(len(query), 2, 1).index_add(0, targets, weights)[targets]
        actual = torch.zeros_like(query).index_add(0, targets, weights / totals * value[sources])
    assert_same_value_and_gradient(actual, expected, inputs)


@pytest.mark.parametrize("key_sizes, query_sizes", [([0, 0], [2, 1]), ([2, 1], [0, 0]), ([0], [0])])
def test_reference_attention_without_edges_is_zero(key_sizes, query_sizes):
    edges = CompleteEdges(Layout.from_sizes(key_sizes), Layout.from_sizes(query_sizes))
    inputs = [
        torch.randn(sum(sizes), 2, 4, requires_grad=True)
        for sizes in (query_sizes, key_sizes, key_sizes)
    ]
    assert_same_value_and_gradient(*run_both_backends(edges.attend, *inputs), inputs)


def test_bf16_matmul_attention_matches_reference(monkeypatch):
    monkeypatch.delattr(attention, "BucketedAttention")
    layout = Layout.from_sizes([150, 0, 7, 120])
    inputs = torch.randn(3, len(layout), 2, 16).bfloat16()
    with torch.no_grad(), enable_bf16():
        assert_close_by_norm(*run_both_backends(CompleteEdges(layout, layout).attend, *inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("create_layer", [KANLinear, NodeLinear, lambda i, o: mlp(i, 9, o)])
@pytest.mark.parametrize("row_count", [1, 70])
def test_training_backends_match_reference(create_layer, dtype, row_count, monkeypatch):
    monkeypatch.setattr(kan, "_CHUNK_ELEMENTS", 2000)
    monkeypatch.setattr(kan, "_TABLE_CHUNK_ROWS", 50)
    layer, x = create_layer(6, 4), torch.randn(row_count, 6, dtype=dtype, requires_grad=True)
    with enable_bf16(dtype == torch.bfloat16):
        outputs = run_both_backends(layer, x)
    results = [
        [out, *torch.autograd.grad(out.sum(), [x, *layer.parameters()], retain_graph=True)]
        for out in outputs
    ]
    for actual, expected in zip(*results, strict=True):
        assert_close_by_norm(actual, expected, 1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("create_layer", [KANLinear, lambda i, o: mlp(i, 9, o)])
def test_packed_weights_match_reference(create_layer, mock_onednn):
    layer, x = create_layer(6, 4).eval(), torch.randn(70, 6).bfloat16()
    assert onednn.is_onednn_available()
    mock_onednn.calls.clear()
    with torch.no_grad(), enable_bf16():
        assert_close_by_norm(*run_both_backends(layer, x))
    assert len(mock_onednn.calls) == 2


def test_training_on_the_reference_backend_invalidates_packed_weights(mock_onednn):
    layer, x = NodeLinear(6, 4).eval(), torch.randn(5, 6)
    for _ in range(2):
        with torch.no_grad(), enable_bf16():
            assert_close_by_norm(*run_both_backends(layer, x))
        with use_reference_backend():
            layer(x).sum().backward()
        torch.optim.AdamW(layer.parameters(), lr=1, fused=True).step()
    assert mock_onednn.calls


@pytest.mark.parametrize(
    "name", ["_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise"]
)
@pytest.mark.parametrize("is_missing", [True, False])
def test_missing_or_changed_private_operator_falls_back(name, is_missing, mock_onednn):
    if is_missing:
        delattr(mock_onednn, name)
    else:
        setattr(mock_onednn, name, lambda *_, new_argument: None)
    layer, x = NodeLinear(6, 4).eval(), torch.randn(5, 6)
    with torch.no_grad(), enable_bf16():
        assert layer(x).equal(linear(x, layer.weight, layer.bias))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
def test_probe_accepts_the_installed_operators_on_bf16_hardware():
    assert onednn.is_onednn_available() == torch.ops.mkldnn._is_mkldnn_bf16_supported()


@pytest.mark.parametrize("module", [onednn, max_ppmi])
def test_import_runs_no_private_operator_and_adds_no_warnings_filter(module, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        runpy.run_path(module.__file__)
        assert not warnings.filters


@pytest.mark.parametrize("name", ["mmkt", "kd-msa", "mult"])
def test_model_has_the_same_loss_and_gradients_on_both_backends(name):
    model, dataset = create_small_model(name), toy_graphs()
    batch, labels = dataset.batch(np.arange(len(dataset))), torch.randn(4, len(dataset))
    losses = run_both_backends(Objective(model), batch, labels)
    assert_same_value_and_gradient(*losses, list(model.parameters()))


def test_reference_backend_disables_the_bf16_fast_paths(mock_onednn):
    model, batch = create_small_model("kd-msa", {"layers": 1}), toy_graphs().batch(np.arange(4))
    with (
        torch.no_grad(),
        enable_bf16(),
        mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as baddbmm_spy,
        mock.patch.object(kan, "lookup_splines", wraps=kan.lookup_splines) as lookup,
    ):
        expected = use_reference_backend()(model)(batch).scores
        assert not (mock_onednn.calls or baddbmm_spy.called or lookup.called)
        assert_close(model(batch).scores, expected, atol=0.02, rtol=0.02)
        assert mock_onednn.calls and baddbmm_spy.called and lookup.called
