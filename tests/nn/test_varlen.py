"""The varlen kernel requires a GPU, so these tests patch it with a reference implementation."""

import numpy as np
import pytest
import torch

from kgmsa.nn import CompleteEdges, Layout
from kgmsa.nn.backends import attention, varlen_attention
from tests.helpers import assert_same_value_and_gradient, emulate_varlen_attention


@pytest.mark.parametrize("seed", range(8))
def test_varlen_attention_matches_bucketed_attention(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    keys, queries = (Layout.from_sizes(rng.integers(seed % 2, 5, 9)) for _ in range(2))
    keys = keys.followed_by(keys) if seed % 4 > 1 else keys
    queries = queries.followed_by(queries) if seed > 3 else queries
    inputs = [
        torch.randn(len(layout), 2, 8, requires_grad=True) for layout in (queries, keys, keys)
    ]
    complete_edges, calls = CompleteEdges(keys, queries), []
    expected = complete_edges.attend(*inputs)
    monkeypatch.setattr(attention, "supports_varlen_attention", lambda *_: True)
    monkeypatch.setattr(
        varlen_attention,
        "varlen_attn",
        lambda *a, **k: calls.append(a[5:]) or emulate_varlen_attention(*a, **k),
    )
    assert_same_value_and_gradient(complete_edges.attend(*inputs), expected, inputs)
    assert calls == [(queries.sizes.max(), keys.sizes.max())]
