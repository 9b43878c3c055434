"""Casts that avoid float32 intermediates under CPU bfloat16 autocast."""

from typing import Any

from torch import Tensor, nn

from kgmsa.nn.backends.selection import is_reference_backend
from kgmsa.utils.device import is_cpu_bf16_autocast


def can_use_cpu_bf16_fast_path(x: Tensor) -> bool:
    """Return whether the fast paths of CPU bfloat16 autocast apply to ``x``."""
    return is_cpu_bf16_autocast(x) and not is_reference_backend()


def cast_to_bf16_on_cpu(x: Tensor) -> Tensor:
    """Cast ``x`` to bfloat16 once, if CPU autocast would otherwise cast it at each use."""
    return x.bfloat16() if can_use_cpu_bf16_fast_path(x) else x


def cast_residual_stream(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    """Apply :func:`cast_to_bf16_on_cpu`, as a forward hook of an encoder's input layer."""
    return cast_to_bf16_on_cpu(output)
