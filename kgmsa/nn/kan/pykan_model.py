"""Convert a stack of :class:`~kgmsa.nn.KANLinear` layers to a pykan model."""

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from torch import nn

from kgmsa.errors import ConfigError
from kgmsa.nn.kan.kan_linear import KANLinear
from kgmsa.nn.kan.pykan import import_pykan, match_device_and_dtype
from kgmsa.nn.splines import SPLINE_DEGREE
from kgmsa.utils.device import preserve_random_state

if TYPE_CHECKING:
    from kan import KAN


def to_pykan_model(layers: Iterable[KANLinear]) -> "KAN":
    """Convert consecutive layers to a pykan model, for plotting, pruning and symbolic regression.

    Run a forward pass of the model first: pykan plots and fits the activations of the last one.

    Args:
        layers: Directly connected :class:`KANLinear` layers, such as an
            :class:`~torch.nn.Sequential`.

    Returns:
        A ``KAN`` with a copy of the weights, and with automatic checkpoints disabled.

    Raises:
        ConfigError: If ``layers`` is empty, contains another layer type, or has mismatched sizes.
    """
    layer_list = list(layers)
    _validate_layers(layer_list)
    grid_sizes = [layer.grid_size for layer in layer_list]
    with preserve_random_state():  # pykan reseeds and uses the global generators
        model = import_pykan().KAN(
            width=[layer_list[0].in_features, *(layer.out_features for layer in layer_list)],
            grid=grid_sizes if len(set(grid_sizes)) > 1 else grid_sizes[0],
            k=SPLINE_DEGREE,
            grid_range=list(layer_list[0].grid_range),
            auto_save=False,
        )
    model.act_fun = nn.ModuleList(layer.to_pykan() for layer in layer_list)
    return match_device_and_dtype(model, layer_list[0].base_weight)


def _validate_layers(layers: list[KANLinear]) -> None:
    if not layers:
        raise ConfigError("layers is empty; a pykan model requires at least one layer")
    for layer in layers:
        if not isinstance(layer, KANLinear):
            raise ConfigError(
                f"layers must contain only KANLinear layers, got {type(layer).__name__}"
            )
    for first, second in pairwise(layers):
        if first.out_features != second.in_features:
            raise ConfigError(
                f"consecutive layers must have matching sizes, got out_features="
                f"{first.out_features} followed by in_features={second.in_features}"
            )
