"""Conversion between :class:`~kgmsa.nn.KANLinear` and pykan, which is imported only when used."""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from kgmsa.errors import ConfigError
from kgmsa.nn.splines import SPLINE_DEGREE
from kgmsa.utils.device import preserve_random_state
from kgmsa.utils.extras import import_extra

if TYPE_CHECKING:
    from kan.KANLayer import KANLayer


def create_layer(
    weights: Mapping[str, Tensor], grid_size: int, grid_range: tuple[float, float]
) -> "KANLayer":
    """Return a pykan layer with the state dict ``weights`` of a :class:`~kgmsa.nn.KANLinear`."""
    out_features, in_features = weights["base_weight"].shape
    with preserve_random_state():
        layer = import_pykan().KANLayer(
            in_features, out_features, num=grid_size, k=SPLINE_DEGREE, grid_range=list(grid_range)
        )
    match_device_and_dtype(layer, weights["base_weight"])
    with torch.no_grad():
        layer.scale_base.copy_(weights["base_weight"].T)
        layer.scale_sp.copy_(weights["spline_scale"].T)
        layer.coef.copy_(weights["spline_weight"].permute(2, 0, 1))
    return layer


def read_weights(layer: "KANLayer") -> dict[str, Tensor]:
    """Return a pykan layer's weights as the state dict of a :class:`~kgmsa.nn.KANLinear`."""
    if not isinstance(layer.base_fun, nn.SiLU):
        raise ConfigError(f"KANLinear requires layer.base_fun to be SiLU, got {layer.base_fun}")
    return {
        "base_weight": (layer.scale_base * layer.mask).T,
        "spline_scale": (layer.scale_sp * layer.mask).T,
        "spline_weight": layer.coef.permute(1, 2, 0),
    }


def read_grid(layer: "KANLayer") -> tuple[int, tuple[float, float]]:
    """Return the size and range of a pykan layer's grid, which must be cubic and uniform."""
    if layer.k != SPLINE_DEGREE:
        raise ConfigError(f"KANLinear requires cubic splines (k=3), got layer.k={layer.k}")
    knots = layer.grid.detach().cpu().double()  # [inputs, knots], extended at both ends
    size = knots.size(1) - 1 - 2 * SPLINE_DEGREE
    low, high = knots[0, SPLINE_DEGREE].item(), knots[0, -1 - SPLINE_DEGREE].item()
    uniform = low + (torch.arange(knots.size(1)).double() - SPLINE_DEGREE) * (high - low) / size
    tolerance = 8 * torch.finfo(torch.float32).eps * uniform.abs().max()
    if not ((knots - uniform).abs() <= tolerance).all():
        raise ConfigError(
            "KANLinear requires layer.grid to be one uniform grid for all inputs. "
            "pykan adapts grids to the data unless it is fitted with update_grid=False"
        )
    return size, (low, high)


def match_device_and_dtype(module: nn.Module, weight: Tensor) -> nn.Module:
    """Move a pykan module to the device of ``weight``, and to float64 if that is its dtype."""
    # pykan overrides `to` to accept only a device, and its grids require at least float32.
    module = module.double() if weight.dtype == torch.float64 else module
    return module.to(weight.device)


def import_pykan() -> ModuleType:
    """Import pykan, or raise ``ConfigError`` with the install command."""
    return import_extra("kan", "pykan", "conversion to pykan")
