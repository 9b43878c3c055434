"""The dispatcher of KAN layers."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from kgmsa.nn.backends.kan_basis import compute_basis_checkpointed
from kgmsa.nn.backends.kan_table import lookup_splines
from kgmsa.nn.backends.linear import apply_row_wise
from kgmsa.nn.backends.onednn import apply_packed_linear, get_packed_weights
from kgmsa.nn.backends.precision import can_use_cpu_bf16_fast_path
from kgmsa.nn.backends.selection import is_reference_backend
from kgmsa.nn.splines import Grid, compute_basis

# The basis is many times larger than the input. A chunk of this many elements fits the CPU cache.
_CHUNK_ELEMENTS = 512 * 9 * 128
_TABLE_CHUNK_ROWS = 4096


class KANOperands(NamedTuple):
    """The parameters and the grid of a :class:`~kgmsa.nn.KANLinear`."""

    base_weight: Tensor  # [outputs, inputs]
    spline_scale: Tensor  # [outputs, inputs]
    spline_weight: Tensor  # [outputs, splines, inputs]
    grid_size: int
    grid_range: tuple[float, float]

    def scale_splines(self) -> Tensor:
        """Return the effective weight of each spline, ``[outputs, splines, inputs]``."""
        return self.spline_weight * self.spline_scale.unsqueeze(1)


def compute_kan(layer: nn.Module, x: Tensor, operands: KANOperands, fused: bool) -> Tensor:
    """Map ``[rows, inputs]`` to ``[rows, outputs]``. Cached weights are stored for ``layer``."""
    # The caller's compiler fuses the reference basis and derives its gradient.
    if is_reference_backend() or torch.compiler.is_compiling():
        return _compute_reference(x, operands)
    if x.dtype == torch.bfloat16 and can_use_cpu_bf16_fast_path(x):
        return apply_row_wise(partial(_compute_with_table, layer, operands=operands), x)
    if x.is_cuda and _get_matmul_dtype(operands.base_weight) == torch.bfloat16:
        return _compute_with_table(layer, x.bfloat16(), operands)
    return apply_row_wise(partial(_compute_checkpointed, operands=operands, fused=fused), x)


def _compute_reference(x: Tensor, operands: KANOperands) -> Tensor:
    x, grid, weight = _build_basis_inputs(x, operands)
    return linear(compute_basis(x, grid, _get_matmul_dtype(weight)).flatten(1), weight)


def _compute_checkpointed(x: Tensor, operands: KANOperands, fused: bool) -> Tensor:
    x, grid, weight = _build_basis_inputs(x, operands)
    dtype = _get_matmul_dtype(weight)
    outputs = [
        linear(compute_basis_checkpointed(chunk, grid, dtype, fused).flatten(1), weight)
        for chunk in _split_rows(x, max(1, _CHUNK_ELEMENTS // weight.size(1)))
    ]
    return _concatenate_rows(outputs)


def _compute_with_table(layer: nn.Module, x: Tensor, operands: KANOperands) -> Tensor:
    base_weight, spline_scale, spline_weight, grid_size, grid_range = operands

    def build_weights() -> list[Tensor]:
        return [base_weight.bfloat16(), operands.scale_splines().mT.flatten(1).bfloat16()]

    def get_cache_key() -> list[bytes]:  # the weights are small, so compare their bytes
        parameters = base_weight, spline_scale, spline_weight
        return [parameter.detach().float().numpy().tobytes() for parameter in parameters]

    packed = get_packed_weights(layer, x, get_cache_key, build_weights)
    base, splines = packed or build_weights()
    apply_linear = apply_packed_linear if packed else linear
    outputs = [
        apply_linear(lookup_splines(chunk, grid_size, grid_range).flatten(1), splines)
        for chunk in _split_rows(x, _TABLE_CHUNK_ROWS)
    ]
    return apply_linear(silu(x), base).add_(_concatenate_rows(outputs))


def _build_basis_inputs(x: Tensor, operands: KANOperands) -> tuple[Tensor, Grid, Tensor]:
    """Return ``x`` in at least float32, the grid, and the weight ``[outputs, basis * inputs]``."""
    # In bfloat16, an offset would have a rounding error of up to 1/30 of a grid step.
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    weight = torch.cat([operands.base_weight.unsqueeze(1), operands.scale_splines()], dim=1)
    return x, Grid.uniform(operands.grid_size, operands.grid_range, like=x), weight.flatten(1)


def _split_rows(x: Tensor, cpu_chunk_rows: int) -> tuple[Tensor, ...]:
    return x.split(cpu_chunk_rows) if x.is_cpu else (x,)


def _concatenate_rows(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def _get_matmul_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype in which ``linear`` will run. A basis in that dtype needs no cast."""
    device = weight.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype
