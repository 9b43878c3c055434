from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.attention.varlen import varlen_attn

from kgmsa.datasets.demo import Demo, DemoOptions

SMALL_DEMO = {"reader": {"train": 48, "valid": 16, "test": 16}}
#: Exact comparisons need float32 on the CPU.
CPU_FP32 = {"device": "cpu", "precision": "fp32"}


def make_demo_records(train=48, valid=16, test=16):
    return list(Demo(DemoOptions(train, valid, test)).read(Path()).records)


def have_equal_weights(first_run, second_run):
    first, second = (load_file(run / "model.safetensors") for run in (first_run, second_run))
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def emulate_varlen_attention(
    query, key, value, query_offsets, key_offsets, max_query_length, max_key_length, window_size
):
    """Emulate the GPU's variable-length attention on the CPU, and validate its arguments."""
    meta_inputs = [x.to("meta") for x in (query, key, value, query_offsets, key_offsets)]
    out = varlen_attn(*meta_inputs, max_query_length, max_key_length, window_size=window_size)
    assert out.shape == query.shape
    # Without a window, torch 2.14 and later may select cuDNN; a shorter one would mask keys.
    assert min(window_size) >= max(max_query_length, max_key_length)
    for x, offsets, max_length in (
        (query, query_offsets, max_query_length),
        (key, key_offsets, max_key_length),
    ):
        assert offsets.dtype == torch.int32 and offsets[[0, -1]].tolist() == [0, len(x)]
        assert offsets.diff().min() >= 0 and offsets.diff().max() <= max_length
    spans = zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)
    rows = []
    for (query_start, query_end), (key_start, key_end) in spans:
        logits = (
            torch.einsum("qhc,khc->hqk", query[query_start:query_end], key[key_start:key_end])
            / query.size(2) ** 0.5
        )
        rows.append(torch.einsum("hqk,khc->qhc", logits.softmax(2), value[key_start:key_end]))
    return torch.cat(rows)


def zero_dropout_rates(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    return model


def assert_same_value_and_gradient(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(out, inputs, direction, retain_graph=True, materialize_grads=True)
        for out in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
