"""Gradient clipping inside a fused optimizer's step, which saves one pass over the gradients."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import AdamW, Optimizer

from kgmsa.nn.backends.selection import is_reference_backend


def step_with_clipping(optimizer: Optimizer, max_norm: float) -> None:
    """Run ``clip_grad_norm_`` and ``optimizer.step``, without synchronizing a GPU.

    The first call on a device probes the optimizer, so it must not be captured in a CUDA graph.
    """
    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.grad is not None]
    norm = get_total_norm([parameter.grad for parameter in parameters])
    is_fused = type(optimizer) is AdamW and all(group["fused"] for group in groups)
    if is_fused and not is_reference_backend() and _supports_grad_scale(norm.device):
        _step_with_grad_scale(optimizer, (norm / max_norm).clamp(min=1))
    else:
        clip_grads_with_norm_(parameters, max_norm, norm)
        optimizer.step()


def _step_with_grad_scale(optimizer: Optimizer, scale: Tensor) -> None:
    # Fused optimizers divide the gradients by this private attribute, which GradScaler sets.
    optimizer.grad_scale = scale  # type: ignore[attr-defined]
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale  # type: ignore[attr-defined]


@cache
def _supports_grad_scale(device: torch.device) -> bool:
    """Return whether a step with ``grad_scale=4`` equals one on a quarter of the gradient."""

    def compute_update(gradient: float, scale: float | None) -> Tensor:
        parameter = torch.zeros(1, device=device, requires_grad=True)
        parameter.grad = torch.full_like(parameter, gradient)
        # With eps=1, Adam's first update depends on the gradient's magnitude.
        optimizer = AdamW([parameter], lr=1, eps=1, fused=True)
        if scale is None:
            optimizer.step()
        else:
            _step_with_grad_scale(optimizer, torch.tensor(scale, device=device))
        return parameter

    try:
        return torch.allclose(compute_update(4.0, scale=4.0), compute_update(1.0, scale=None))
    except Exception:  # a private API may fail in any way
        return False
