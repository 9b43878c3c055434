"""The basis functions of a KAN layer: SiLU and uniform cubic B-splines, in closed form.

At ``s`` grid steps from its center, a spline has the value
``(relu(2 - |s|)³ - 4 relu(1 - |s|)³) / 6``. The basis has shape ``[rows, functions, inputs]``,
so that every operation runs along the contiguous input dimension.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

SPLINE_DEGREE = 3


class Grid(NamedTuple):
    """The spline grid, stored as tensors so that one compiled kernel supports every grid."""

    centers: Tensor  # [splines, 1], in steps
    step: Tensor  # []

    @classmethod
    def uniform(cls, size: int, bounds: tuple[float, float], like: Tensor) -> "Grid":
        """Divide ``bounds`` into ``size`` intervals, with one extra spline beyond each end."""
        low, high = bounds
        step = (high - low) / size
        index = torch.arange(size + SPLINE_DEGREE, dtype=like.dtype, device=like.device)
        return cls((index + (low / step - 1)).unsqueeze(1), like.new_full((), step))

    def compute_offsets(self, x: Tensor) -> Tensor:
        """Return the distance in steps from each center, ``[rows, splines, inputs]``."""
        return (x / self.step).unsqueeze(1) - self.centers


def _compute_ramps(offsets: Tensor) -> tuple[Tensor, Tensor]:
    outer_ramp = (2 - offsets.abs()).relu_()
    return outer_ramp, (outer_ramp - 1).relu_()


def evaluate_spline(offsets: Tensor) -> Tensor:
    """Evaluate the cubic B-spline at ``offsets`` steps from its center."""
    outer_ramp, inner_ramp = _compute_ramps(offsets)
    return outer_ramp.pow(3).sub_(inner_ramp.pow(3), alpha=4).mul_(1 / 6)


def evaluate_spline_derivative(offsets: Tensor) -> Tensor:
    """Evaluate the derivative of :func:`evaluate_spline`."""
    outer_ramp, inner_ramp = _compute_ramps(offsets)
    return (
        outer_ramp.square()
        .addcmul_(inner_ramp, inner_ramp, value=-4)
        .mul_(offsets.sign().mul_(-0.5))
    )


def compute_basis(x: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """Evaluate SiLU and the splines: ``[rows, inputs] → [rows, 1 + splines, inputs]``."""
    splines = evaluate_spline(grid.compute_offsets(x))
    return torch.cat([silu(x).unsqueeze(1).to(dtype), splines.to(dtype)], dim=1)
