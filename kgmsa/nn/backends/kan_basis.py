"""The KAN basis with a closed-form backward pass, in eager or compiled kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgmsa.nn.splines import Grid, compute_basis, evaluate_spline_derivative
from kgmsa.utils.device import report_compile_failure

# Smaller inputs, such as a decoder's, do not amortize compilation; sizes 0 and 1 also recompile.
_MIN_ROWS_FOR_COMPILE = 65


def _compute_input_gradient(x: Tensor, grid: Grid, grad_basis: Tensor) -> Tensor:
    """Backpropagate ``grad_basis`` through :func:`compute_basis` to ``x``."""
    spline_gradient = (
        evaluate_spline_derivative(grid.compute_offsets(x)).mul_(grad_basis[:, 1:]).sum(1)
        / grid.step
    )
    sigmoid = x.sigmoid()
    return spline_gradient.addcmul_(grad_basis[:, 0], sigmoid * (1 + x * (1 - sigmoid)))


class _Kernels(NamedTuple):
    basis: Callable[[Tensor, Grid, torch.dtype], Tensor]
    input_gradient: Callable[[Tensor, Grid, Tensor], Tensor]


_EAGER_KERNELS = _Kernels(compute_basis, _compute_input_gradient)


class _CheckpointedBasis(torch.autograd.Function):
    """Saves only ``x`` for the backward pass, instead of every intermediate tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid, dtype: torch.dtype, kernels: _Kernels) -> Tensor:
        ctx.save_for_backward(x)
        ctx.grid, ctx.kernels = grid, kernels
        return kernels.basis(x, grid, dtype)

    @staticmethod
    def backward(ctx: Any, grad_basis: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        # Grad mode is on for a second derivative, which only the eager kernels record.
        kernels = _EAGER_KERNELS if torch.is_grad_enabled() else ctx.kernels
        return kernels.input_gradient(x, ctx.grid, grad_basis), None, None, None


def compute_basis_checkpointed(
    x: Tensor, grid: Grid, dtype: torch.dtype, use_compiled: bool
) -> Tensor:
    """Checkpoint :func:`compute_basis`, compiled if ``use_compiled`` and ``x`` is large."""
    use_compiled = use_compiled and x.size(0) >= _MIN_ROWS_FOR_COMPILE and x.size(1) > 1
    kernels = _get_compiled_kernels(x.device, x.dtype, dtype) if use_compiled else _EAGER_KERNELS
    return _CheckpointedBasis.apply(x, grid, dtype, kernels)


def _compile_kernel(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile ``kernel`` for dynamic shapes, with fixed grad and autocast modes (no recompiles)."""
    compiled = torch.compile(kernel, dynamic=True)

    def call_compiled(*arguments: Any) -> Tensor:
        autocast_off = torch.autocast(arguments[0].device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), autocast_off:
            return compiled(*map(_normalize_argument, arguments))

    return call_compiled


def _normalize_argument(argument: Any) -> Any:
    """Convert tensors to detached, contiguous, non-inference tensors."""
    if isinstance(argument, Grid):
        return Grid(*map(_normalize_argument, argument))
    if isinstance(argument, Tensor):
        return (argument.clone() if argument.is_inference() else argument.detach()).contiguous()
    return argument


@cache
def _get_compiled_kernels(
    device: torch.device, x_dtype: torch.dtype, dtype: torch.dtype
) -> _Kernels:
    """Compile both kernels; on failure, log the error once and return the eager kernels."""
    # Kernels are tuned to the first input's shape. A fixed shape makes resumed runs reproducible.
    x = torch.zeros(500, 128, device=device, dtype=x_dtype)
    grid = Grid.uniform(5, (-1.0, 1.0), like=x)
    try:
        kernels = _Kernels(_compile_kernel(compute_basis), _compile_kernel(_compute_input_gradient))
        kernels.input_gradient(x, grid, kernels.basis(x, grid, dtype))
    except Exception as error:  # Each compiler and platform raises a different exception type.
        report_compile_failure("KAN layers", error)
        return _EAGER_KERNELS
    return kernels
