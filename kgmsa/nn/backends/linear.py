"""The dispatcher of linear layers, and the row padding that reuses their CPU kernels."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from kgmsa.nn.backends.onednn import apply_packed_linear, get_packed_weights, get_weight_version
from kgmsa.nn.backends.precision import can_use_cpu_bf16_fast_path, cast_to_bf16_on_cpu

_MIN_ROW_MULTIPLE = 64


def compute_linear(layer: nn.Linear, x: Tensor, apply_gelu: bool = False) -> Tensor:
    """Apply ``layer`` to ``x``, then a GELU if ``apply_gelu``, which oneDNN's kernel fuses."""
    if packed := get_packed_weights(
        layer, x, lambda: get_weight_version(layer.weight), lambda: [layer.weight]
    ):
        return apply_packed_linear(x, packed[0], layer.bias, apply_gelu)
    out = linear(x, layer.weight, layer.bias)
    return gelu(out) if apply_gelu else out


def apply_row_wise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return ``function(x)``, where each output row depends only on the same row of ``x``."""
    padded = _pad_rows_to_multiple(x)
    return function(x) if padded is x else function(padded)[: len(x)]


def apply_projections(*pairs: tuple[nn.Module, Tensor]) -> list[Tensor]:
    """Return ``layer(x)`` for each pair. An input of several layers is cast and padded once."""
    if not can_use_cpu_bf16_fast_path(pairs[0][1]):
        return [layer(x) for layer, x in pairs]
    inputs = {id(x): x for _, x in pairs}
    padded = {key: _pad_rows_to_multiple(cast_to_bf16_on_cpu(x)) for key, x in inputs.items()}
    return [layer(padded[id(x)])[: len(x)] for layer, x in pairs]


def _pad_rows_to_multiple(x: Tensor) -> Tensor:
    """Zero-pad the rows of ``x`` to a multiple of a block size, under CPU bfloat16 autocast.

    oneDNN builds a kernel for each new shape, which costs more than a small matrix
    multiplication, and the number of nodes varies between batches.
    """
    if not can_use_cpu_bf16_fast_path(x):
        return x
    row_count = len(x)
    padding_count = -row_count % max(_MIN_ROW_MULTIPLE, 2 ** row_count.bit_length() // 16)
    if x.dim() != 2 or row_count < _MIN_ROW_MULTIPLE or not padding_count:
        return x
    return torch.cat([x, x.new_zeros(padding_count, x.size(1))])
