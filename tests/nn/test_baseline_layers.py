"""Compares each layer with a per-sample reference loop or with the equivalent PyTorch layer."""

from functools import reduce
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from kgmsa.nn import (
    CoAttention,
    CompleteEdges,
    CrossTransformer,
    GuidedPooling,
    Layout,
    LowRankFusion,
    LSTMSummary,
    SequenceLSTM,
    TensorFusion,
    WeightedFusion,
    first_nodes,
    last_nodes,
    temporal_windows,
)
from tests.helpers import assert_same_value_and_gradient


@pytest.fixture(params=range(3))
def sizes(request):
    """Seed torch, and return random sequence lengths that include 0 and 1."""
    torch.manual_seed(request.param)
    rng = np.random.default_rng(request.param)
    return rng.permutation([0, 1, *rng.integers(0, 9, 4), 7]).tolist()


def create_nodes(sizes, width=3):
    return torch.randn(sum(sizes), width, requires_grad=True), Layout.from_sizes(sizes)


def append_ones(z):
    return torch.cat([z, torch.ones(len(z), 1)], dim=1)


def test_first_and_last_nodes(sizes):
    x, layout = create_nodes(sizes)
    for select_nodes, index in (first_nodes, 0), (last_nodes, -1):
        expected = [
            sequence[index] if len(sequence) else torch.zeros(3) for sequence in x.split(sizes)
        ]
        assert select_nodes(x, layout).equal(torch.stack(expected))


@pytest.mark.parametrize("size", [1, 3, 5])
def test_linear_on_temporal_windows_matches_conv1d(sizes, size):
    (x, layout), conv = create_nodes(sizes), nn.Conv1d(3, 2, size, padding="same")
    actual = temporal_windows(x, layout, size) @ conv.weight.mT.flatten(1).T + conv.bias
    expected = torch.cat([conv(sequence.T).T for sequence in x.split(sizes) if len(sequence)])
    assert_same_value_and_gradient(actual, expected, [x])


def build_reference_lstm(layers):
    cells = layers[0].cells
    lstm = nn.LSTM(3, cells[0].hidden_size, len(layers), bidirectional=len(cells) == 2)
    weights = {
        f"{name}_l{depth}{suffix}": weight
        for depth, layer in enumerate(layers)
        for cell, suffix in zip(layer.cells, ["", "_reverse"], strict=False)
        for name, weight in cell.named_parameters()
    }
    lstm.load_state_dict(weights)
    return lstm


def test_sequence_lstm_matches_pytorch_with_initial_state(sizes):
    (x, layout), layer = create_nodes(sizes), SequenceLSTM(3, 4)
    initial_state, lstm = (
        torch.randn(len(sizes), 2, 2, 4, requires_grad=True),
        build_reference_lstm([layer]),
    )
    samples = zip(x.split(sizes), initial_state, strict=True)
    expected = [lstm(sequence, (s[:, 0], s[:, 1]))[0] for sequence, s in samples if len(sequence)]
    actual = layer(x, layout, initial_state.flatten(1))
    assert_same_value_and_gradient(actual, torch.cat(expected), [x, initial_state])


@pytest.mark.parametrize("depth, directions", [(1, 1), (2, 2)])
def test_lstm_summary_returns_final_state_of_last_layer(sizes, depth, directions):
    (x, layout), layer = (
        create_nodes(sizes),
        LSTMSummary(3, 4, depth, bidirectional=directions == 2),
    )
    lstm = build_reference_lstm(layer.layers)
    expected = [
        lstm(sequence)[1][0][-directions:].flatten()
        if len(sequence)
        else torch.zeros(4 * directions)
        for sequence in x.split(sizes)
    ]
    assert_same_value_and_gradient(layer(x, layout), torch.stack(expected), [x])


@pytest.mark.parametrize("widths", [[3], [2, 4], [2, 3, 4]])
def test_tensor_fusion_weights_every_product_of_features(widths):
    layer, vectors = TensorFusion(widths, 5), [torch.randn(6, width) for width in widths]
    columns = product(*(append_ones(z).T for z in vectors))
    products = torch.stack([reduce(torch.mul, combination) for combination in columns], dim=1)
    torch.testing.assert_close(layer(vectors), layer.lin(products))


@pytest.mark.parametrize("rank", [1, 4])
@pytest.mark.parametrize("widths", [[3], [2, 4], [2, 3, 4]])
def test_low_rank_fusion_matches_tensor_fusion(widths, rank):
    low_rank, full = LowRankFusion(widths, 5, rank), TensorFusion(widths, 5)
    for parameter in low_rank.parameters():
        nn.init.normal_(parameter)
    factors = [
        torch.cat([f.weight, f.bias[:, None]], 1).view(rank, 5, -1) for f in low_rank.factors
    ]
    weight = [
        sum(reduce(torch.kron, [factor[term, out] for factor in factors]) for term in range(rank))
        for out in range(5)
    ]
    full.lin.load_state_dict({"weight": torch.stack(weight), "bias": low_rank.bias})
    vectors = [torch.randn(6, width, requires_grad=True) for width in widths]
    assert_same_value_and_gradient(low_rank(vectors), full(vectors), vectors)


def test_cross_transformer_layers_attend_to_original_source(sizes):
    (x, targets), (source, sources) = create_nodes(sizes, 4), create_nodes(sizes[::-1], 4)
    transformer, expected = CrossTransformer(4, layers=2, heads=1), []
    for state, keys in zip(x.split(sizes), source.split(sizes[::-1]), strict=True):
        for layer in transformer.layers:
            attention, normed = layer.attention, layer.attention_norm(keys)
            logits = attention.lin_query(layer.attention_norm(state)) @ attention.lin_key(normed).T
            state = state + attention.lin_out((logits / 2).softmax(1) @ attention.lin_value(normed))
            state = state + layer.feed_forward(layer.feed_forward_norm(state))
        expected.append(transformer.norm(state))
    actual = transformer(x, CompleteEdges(sources, targets), source)
    assert_same_value_and_gradient(actual, torch.cat(expected), [x, source])


def test_guided_pooling_averages_attention_over_present_guides(sizes):
    (x, layout), layer = create_nodes(sizes), GuidedPooling(3, 2)
    guides = torch.randn(len(sizes), 2, 3, requires_grad=True)
    present = torch.tensor([[True, sample % 2 == 0] for sample in range(len(sizes))])
    expected = []
    for sequence, sample_guides, is_present in zip(x.split(sizes), guides, present, strict=True):
        attentions = [
            layer.scorers[n](torch.cat([sequence, sample_guides[n].expand_as(sequence)], dim=1))[
                :, 0
            ].softmax(0)
            for n in range(2)
            if is_present[n]
        ]
        expected.append(torch.stack(attentions).mean(dim=0) @ sequence)
    actual = layer(x, layout, guides, present)
    assert_same_value_and_gradient(actual, torch.stack(expected), [x, guides])


def test_weighted_fusion_averages_present_modalities():
    layer, vectors = WeightedFusion(3, 2), torch.randn(2, 2, 3)
    fused, weights = layer(vectors, torch.tensor([[True, True], [True, False]]))
    expected_weights = torch.cat([layer.scorers[m](vectors[0, m]) for m in range(2)]).softmax(0)
    weighted_sum = sum(expected_weights[m] * layer.lins[m](vectors[0, m]).tanh() for m in range(2))
    torch.testing.assert_close(
        fused, torch.stack([weighted_sum, layer.lins[0](vectors[1, 0]).tanh()])
    )
    torch.testing.assert_close(weights, torch.stack([expected_weights, torch.tensor([1.0, 0])]))


def test_co_attention_weights_marked_nodes_by_maximum_affinity(sizes):
    (x, layout), layer = create_nodes(sizes, 4), CoAttention(4)
    marked, expected = torch.rand(len(x)) < 0.5, []
    for sequence, mask in zip(x.split(sizes), marked.split(sizes), strict=True):
        total = torch.zeros(4)
        for tag in sequence[mask] if not mask.all() else []:
            total = total + tag * max(
                (tag @ layer.lin(word) / 2).tanh() for word in sequence[~mask]
            )
        expected.append(total)
    assert_same_value_and_gradient(layer(x, layout, marked), torch.stack(expected), [x])
