import numpy as np
import pytest
import torch

from kgmsa.nn import Attention, CompleteEdges, Layout, TextGuidance, TokenEmbedding
from kgmsa.nn.backends import bucketed_attention
from tests.helpers import assert_same_value_and_gradient


def compute_reference_attention(layer, source, target, neighbors):
    width = target.size(1) // layer.heads
    rows = []
    for i in range(len(target)):
        heads = []
        for head in range(layer.heads):
            head_slice = slice(head * width, (head + 1) * width)
            query = layer.lin_query(target[i])[head_slice]
            exp_logits = [
                (query @ layer.lin_key(source[j])[head_slice] / width**0.5).exp()
                for j in neighbors[i]
            ]
            total = torch.zeros(width)
            for exp_logit, j in zip(exp_logits, neighbors[i], strict=True):
                total = total + exp_logit / sum(exp_logits) * layer.lin_value(source[j])[head_slice]
            heads.append(total)
        rows.append(layer.lin_out(torch.cat(heads)))
    return torch.stack(rows)


@pytest.mark.parametrize("max_padding", [0, 6, 10**6])
@pytest.mark.parametrize("seed", range(4))
def test_fused_and_message_passing_attention_match_reference(seed, max_padding, monkeypatch):
    monkeypatch.setattr(bucketed_attention, "_CPU_MAX_PADDING", max_padding)
    rng = np.random.default_rng(seed)
    keys = Layout(rng.integers(0, 5, 13), 7)  # unsorted; the last two samples are empty
    queries = Layout.from_sizes([*rng.integers(0, 4, 6), 2])
    source, target = (torch.randn(len(layout), 8, requires_grad=True) for layout in (keys, queries))
    layer, edges = Attention(8, heads=2), CompleteEdges(keys, queries)
    neighbors = [np.flatnonzero(keys.samples == sample) for sample in queries.samples]

    expected = compute_reference_attention(layer, source, target, neighbors)
    for edge_format in edges, edges.edge_index:
        inputs = [source, target, *layer.parameters()]
        assert_same_value_and_gradient(layer((source, target), edge_format), expected, inputs)
    assert not expected[-1].any()


@pytest.mark.parametrize("logit, uses_matmul", [(0, True), (-10, True), (40, False), (-99, False)])
@pytest.mark.parametrize("seed", range(3))
def test_bf16_inference_matches_per_sample_softmax(seed, logit, uses_matmul, monkeypatch):
    kernel, kernel_calls = bucketed_attention.scaled_dot_product_attention, []
    monkeypatch.setattr(
        bucketed_attention,
        "scaled_dot_product_attention",
        lambda *x: kernel_calls.append(x) or kernel(*x),
    )
    rng = np.random.default_rng(seed)
    keys = Layout.from_sizes([*rng.integers(1, 90, 12), 0, 600, 32])
    queries = Layout.from_sizes([*rng.integers(0, 90, 12), 5, 500, 32])
    query, key, value = (torch.randn(len(x), 2, 16).bfloat16() for x in (queries, keys, keys))
    query[..., 0], key[..., 0] = logit, 4  # shifts every logit
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actual = CompleteEdges(keys, queries).attend(query, key, value)

    inputs_with_layouts = zip((query, key, value), (queries, keys, keys), strict=True)
    samples = zip(
        *(x.double().split(layout.sizes.tolist()) for x, layout in inputs_with_layouts), strict=True
    )
    expected = [
        torch.einsum("qhk,khc->qhc", (torch.einsum("qhc,khc->qhk", q, k) / 4).softmax(2), v)
        for q, k, v in samples
    ]
    # Logits are rounded to bfloat16, as in an eager Hugging Face encoder.
    error = (actual - torch.cat(expected)).abs()
    assert error.mean() < (0.015 if logit == -10 else 0.002)
    assert not actual[queries.samples == 12].any()
    assert bool(kernel_calls) != uses_matmul


def test_bf16_inference_supports_unsorted_nodes_and_varying_head_shapes():
    rng = np.random.default_rng(0)
    keys, queries = (Layout(rng.integers(0, 9, size), 10) for size in (700, 900))
    edges = CompleteEdges(keys, queries)
    for head_shape in (2, 8), (4, 4), (2, 8):
        inputs = [
            torch.randn(len(layout), *head_shape).bfloat16() for layout in (queries, keys, keys)
        ]
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            actual = edges.attend(*inputs)
        torch.testing.assert_close(actual, edges.buckets.attend(*inputs), atol=0.03, rtol=0.03)


def test_bf16_inference_supports_values_wider_than_keys():
    layout = Layout.from_sizes([200, 200])
    edges = CompleteEdges(layout, layout)
    inputs = [torch.randn(400, 2, width).bfloat16() for width in (16, 16, 32)]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(edges.attend(*inputs), edges.buckets.attend(*inputs))


def test_sparse_attention_matches_reference():
    x, adjacency = torch.randn(9, 8, requires_grad=True), torch.rand(9, 9) < 0.25
    layer = Attention(8, heads=4)
    expected = compute_reference_attention(
        layer, x, x, [column.nonzero()[:, 0] for column in adjacency.T]
    )
    assert_same_value_and_gradient(layer(x, adjacency.nonzero().T), expected, [x])


@pytest.mark.parametrize("key_sizes, query_sizes", [([0, 0], [2, 1]), ([2, 1], [0, 0]), ([0], [0])])
def test_batch_without_edges_has_zero_output_and_gradients(key_sizes, query_sizes):
    edges = CompleteEdges(Layout.from_sizes(key_sizes), Layout.from_sizes(query_sizes))
    for edge_format in edges, edges.edge_index:
        layer = Attention(8, heads=2)
        out = layer((torch.randn(sum(key_sizes), 8), torch.randn(sum(query_sizes), 8)), edge_format)
        out.sum().backward()
        assert out.equal(torch.zeros(sum(query_sizes), 8))
        assert all(not parameter.grad.any() for parameter in layer.parameters())


def test_return_attention_weights():
    layout = Layout.from_sizes([3, 0, 2])
    layer, x, edges = Attention(8, heads=2), torch.randn(5, 8), CompleteEdges(layout, layout)
    out, (edge_index, alpha) = layer(x, edges, return_attention_weights=True)
    torch.testing.assert_close(out, layer(x, edges))
    assert alpha.shape == (13, 2)
    torch.testing.assert_close(
        torch.zeros(5, 2).index_add(0, edge_index[1], alpha), torch.ones(5, 2)
    )


def test_bucketing_limits_padding_from_one_long_sample(monkeypatch):
    pair_counts = []

    def record_pair_count(query, key, *rest):
        pair_counts.append(len(query) * query.size(2) * key.size(2))
        return torch.nn.functional.scaled_dot_product_attention(query, key, *rest)

    monkeypatch.setattr(bucketed_attention, "scaled_dot_product_attention", record_pair_count)
    layout = Layout.from_sizes([20] * 15 + [500] + [22] * 16)
    Attention(8, heads=2)(torch.randn(len(layout), 8), CompleteEdges(layout, layout))
    assert sum(pair_counts) < 1.1 * (layout.sizes**2).sum()


def test_token_embedding_matches_first_rows_of_full_self_attention():
    embedding = TokenEmbedding(5, channels=8, num_tokens=3, heads=2)
    x, pos = torch.randn(7, 5), torch.arange(7)
    tokens, frames, combined = (Layout.from_sizes([n]) for n in (3, 7, 10))
    combined_features = torch.cat([embedding.tokens, embedding.projection(x, pos)])
    expected = embedding.layer(combined_features, CompleteEdges(combined, combined))[:3]
    actual = embedding(x, pos, 1, CompleteEdges(tokens, tokens), CompleteEdges(frames, tokens))
    torch.testing.assert_close(actual, expected)


def test_text_guidance_sums_over_present_modalities():
    relations = [("audio", "text"), ("vision", "text")]
    layer = TextGuidance(8, relations, heads=2)
    sizes = {"text": [2, 2], "audio": [3, 1], "vision": [2, 0]}
    x = {modality: torch.randn(sum(n), 8) for modality, n in sizes.items()}
    edges = {
        pair: CompleteEdges(*(Layout.from_sizes(sizes[m]) for m in pair)) for pair in relations
    }
    neighbors = {"audio": [[0, 1, 2]] * 2 + [[3]] * 2, "vision": [[0, 1]] * 2 + [[]] * 2}
    updates = [
        compute_reference_attention(
            attention, norm(x[modality]), layer.query(x["text"]), neighbors[modality]
        )
        for modality, norm, attention in zip(
            neighbors, layer.source_norms, layer.attentions, strict=True
        )
    ]
    torch.testing.assert_close(layer(x, edges)["text"], layer.out(sum(updates)))
