"""Device and precision selection."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kgmsa.errors import ConfigError
from kgmsa.utils.logging import logger

PRECISIONS = ("auto", "bf16", "fp32")
# Excludes cuDNN, which builds a plan for each new shape; batch shapes rarely repeat.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class DeviceConfig:
    """The device on which a model runs, and its precision: ``bf16`` or ``fp32``."""

    device: torch.device
    precision: str

    @classmethod
    def resolve(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Resolve ``auto``: a GPU if one is available, and bf16 if the device supports it."""
        if precision not in PRECISIONS:
            raise ConfigError(
                f"unknown precision {precision!r}; choose from: {', '.join(PRECISIONS)}"
            )
        resolved_device = _resolve_device(device)
        if precision == "auto":
            precision = "bf16" if _supports_bf16(resolved_device) else "fp32"
        return cls(resolved_device, precision)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Apply the precision and the attention backends for a forward pass."""
        mixed_precision = torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16")
        with mixed_precision, restrict_attention_kernels():
            yield

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"


def restrict_attention_kernels() -> AbstractContextManager:
    """Return a context that restricts scaled dot-product attention to the non-cuDNN backends."""
    return sdpa_kernel(_ATTENTION_KERNELS)


def _resolve_device(name: str) -> torch.device:
    available = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        indices = range(torch.accelerator.device_count())
        available += [accelerator.type, *(f"{accelerator.type}:{index}" for index in indices)]
    if name == "auto":  # other accelerators are untested, so they must be requested by name
        name = "cuda" if "cuda" in available else "cpu"
    if name not in available:
        raise ConfigError(f"device {name!r} is not available; choose from: {', '.join(available)}")
    return torch.device(name)


def _supports_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))


def is_cpu_bf16_autocast(x: torch.Tensor) -> bool:
    """Return whether matrix multiplications of ``x`` run eagerly under CPU bfloat16 autocast."""
    return (
        x.is_cpu
        and x.dtype != torch.float64
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
        and not torch.compiler.is_compiling()
    )


def report_compile_failure(layer_description: str, error: Exception) -> None:
    """Log in one line why layers fall back to eager mode."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    logger.warning(
        f"torch.compile failed for {layer_description} ({reason}); falling back to eager mode"
    )


@contextmanager
def preserve_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Restore Python's, NumPy's and PyTorch's random generators on exit.

    PyTorch's are those of the CPU and of ``device``, or of the CPU and all GPUs if it is ``None``.
    """
    # With an outdated driver, GPUs are counted but their generators cannot be read.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus: Sequence[int | torch.device] = range(gpu_count)
    if device is not None:
        gpus = [device] if device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
