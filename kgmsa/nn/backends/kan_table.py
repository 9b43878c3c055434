"""A lookup table of the splines at every bfloat16 value, many times faster than computing them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from kgmsa.nn.splines import Grid, evaluate_spline, evaluate_spline_derivative


def lookup_splines(x: Tensor, grid_size: int, grid_range: tuple[float, float]) -> Tensor:
    """Look up the splines of ``x``: ``[rows, inputs] → [rows, inputs, splines]``, in bfloat16."""
    return _SplineLookup.apply(x, *_get_tables(grid_size, grid_range, x.device))


@cache
@torch.inference_mode(False)
def _get_tables(
    size: int, bounds: tuple[float, float], device: torch.device
) -> tuple[Grid, Tensor, Tensor]:
    """Return the grid, and the spline values and derivatives for each 16-bit pattern."""
    inputs = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16).float()
    grid = Grid.uniform(size, bounds, like=inputs)
    offsets = grid.compute_offsets(inputs.unsqueeze(1)).squeeze(2)
    return (
        grid,
        evaluate_spline(offsets).bfloat16(),
        (evaluate_spline_derivative(offsets) / grid.step).bfloat16(),
    )


def _gather_rows(table: Tensor, x: Tensor) -> Tensor:
    bits = x.view(torch.uint16).long()
    if table[0].nbytes != torch.complex128.itemsize:
        return embedding(bits, table)
    # With the default grid, a row is 16 bytes, so it can be gathered as one complex128 element.
    packed_rows = table.view(torch.complex128).T.expand(len(x), -1)
    return packed_rows.gather(1, bits).unsqueeze(2).view(table.dtype)


class _SplineLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid, values: Tensor, derivatives: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.grid, ctx.derivatives = grid, derivatives
        return _gather_rows(values, x)

    @staticmethod
    def backward(ctx: Any, grad_splines: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # double backward: a table lookup is not differentiable
            derivatives = (
                evaluate_spline_derivative(ctx.grid.compute_offsets(x.float())).mT / ctx.grid.step
            )
            return (derivatives * grad_splines).sum(dim=2), None, None, None
        terms = _gather_rows(ctx.derivatives, x).mul_(grad_splines)
        # On a CPU, a matrix-vector product is much faster than a sum over a short dimension.
        sums = terms @ terms.new_ones(terms.size(2)) if x.is_cpu else terms.sum(dim=2)
        return sums, None, None, None
