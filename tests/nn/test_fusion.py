import math
from itertools import permutations

import pytest
import torch

from kgmsa.nn import (
    CompleteEdges,
    FeatureGate,
    Layout,
    ModalityGuidedFusion,
    PositionalProjection,
    SlotPooling,
    error_weights,
    kan_block,
    kan_sized_mlp,
)


def test_guided_fusion_averages_over_present_source_modalities():
    sizes = {"text": [2, 3, 1], "audio": [4, 2, 0], "vision": [1, 0, 0]}
    relations = list(permutations(sizes, 2))
    layer = ModalityGuidedFusion(8, list(sizes), relations, heads=2)
    x = {modality: torch.randn(sum(n), 8) for modality, n in sizes.items()}
    edges = {
        pair: CompleteEdges(*(Layout.from_sizes(sizes[m]) for m in pair)) for pair in relations
    }
    fused = layer(x, edges)

    for target, branch in layer.branches.items():
        for sample, target_nodes in enumerate(x[target].split(sizes[target])):
            updates = []
            for source, attention in branch.attentions.items():
                if len(source_nodes := x[source].split(sizes[source])[sample]):
                    edge_index = torch.ones(len(source_nodes), len(target_nodes)).nonzero().T
                    updates.append(attention((source_nodes, target_nodes), edge_index))
            hidden = branch.attention_norm(target_nodes + sum(updates) / max(len(updates), 1))
            expected = branch.feed_forward_norm(hidden + branch.feed_forward(hidden))
            torch.testing.assert_close(fused[target].split(sizes[target])[sample], expected)


@pytest.mark.parametrize("slots", [1, 3, 8])
def test_slot_pooling_matches_upsampling_then_averaging(slots):
    sizes = [1, 3, 0, 8, 21, 0]
    x = torch.randn(sum(sizes), 4)
    pooled = SlotPooling(slots)(x, Layout.from_sizes(sizes))
    for sequence, actual in zip(x.split(sizes), pooled, strict=True):
        upsampled = sequence.repeat_interleave(slots, dim=0).view(slots, len(sequence), 4)
        torch.testing.assert_close(actual, upsampled.mean(dim=1).nan_to_num())


def test_error_weights_match_kd_msa_equation_5():
    estimates = torch.tensor([[[1.0], [0.0], [-2.0]]] * 2, requires_grad=True)
    present = torch.tensor([[True, True, True], [True, False, True]])
    weights = error_weights(estimates, torch.tensor([[0.5], [0.5]]), present, k=0.3)
    unnormalized = torch.tensor([math.exp(-0.3 * (y - 0.5) ** 2) for y in (1, 0, -2)]) * present
    torch.testing.assert_close(weights, unnormalized / unnormalized.sum(dim=1, keepdim=True))
    assert not weights.requires_grad


def test_error_weights_are_finite_for_large_errors_and_missing_modalities():
    estimates = torch.tensor([[[900.0], [1000.0]]] * 2, dtype=torch.bfloat16)
    present = torch.tensor([[True, True], [False, False]])
    assert error_weights(estimates, torch.zeros(2, 1), present, k=5).tolist() == [[1, 0], [0, 0]]


def test_feature_gate_matches_mmkt_equations_15_and_16():
    gate, h = FeatureGate(6, 3), torch.randn(6)
    hidden = (gate.lin1.weight @ h + gate.lin1.bias).clamp(min=0)
    torch.testing.assert_close(
        gate(h), h / (1 + (-gate.lin2.weight @ hidden - gate.lin2.bias).exp())
    )


def test_positional_encoding_is_sinusoidal_at_large_positions():
    projection = PositionalProjection(2, 4)
    encoding = projection(torch.zeros(1, 2), torch.tensor([3000])) - projection.lin.bias
    expected = torch.tensor([[math.sin(3000), math.cos(3000), math.sin(30), math.cos(30)]])
    torch.testing.assert_close(encoding, expected, atol=1e-3, rtol=0)


def test_kan_sized_mlp_matches_kan_parameter_count():
    parameter_counts = [
        sum(p.numel() for p in build_block(128, 64, 128).parameters())
        for build_block in (kan_block, kan_sized_mlp)
    ]
    assert parameter_counts[1] == pytest.approx(parameter_counts[0], rel=0.01)


def test_slot_pooling_of_long_sequence_is_accurate_in_bf16():
    layout, x = Layout.from_sizes([3, 20_000]), (1 + torch.rand(20_003, 4)).bfloat16()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        pooled = SlotPooling()(x, layout)
    torch.testing.assert_close(pooled.float(), SlotPooling()(x.float(), layout), atol=0, rtol=0.01)
