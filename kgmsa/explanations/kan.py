"""The curves that KAN layers have learned."""

from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor, nn

from kgmsa.data import GraphDataset
from kgmsa.errors import ConfigError, DataError
from kgmsa.explanations.sample import record_inputs
from kgmsa.nn import KANLinear
from kgmsa.nn.kan.pykan_model import to_pykan_model
from kgmsa.nn.splines import SPLINE_DEGREE, Grid, evaluate_spline
from kgmsa.runs.predictor import Predictor
from kgmsa.utils.device import preserve_random_state

if TYPE_CHECKING:
    from kan import KAN

_POINT_COUNT = 67
#: pykan's symbolic fits try 10,000 parameter pairs on every row.
_MAX_ROWS = 512


def kan_curves(model: nn.Module, count: int = 5) -> pd.DataFrame | None:
    """Tabulate the curves of each KAN layer whose spline terms have the highest variance.

    Args:
        model: The model to search for :class:`~kgmsa.nn.KANLinear` layers.
        count: The number of curves for each layer.

    Returns:
        One row for each point: ``layer``, the curve's ``input`` and ``output`` channel, ``x``, the
        curve's value ``y``, and its ``spline`` term; ``y - spline`` is a multiple of SiLU.
        ``None`` if the model has no KAN layer.
    """
    tables = [
        _tabulate_top_curves(layer, count).assign(layer=name)
        for name, layer in _find_kan_layers(model).items()
    ]
    columns = ["layer", "input", "output", "x", "y", "spline"]
    return pd.concat(tables, ignore_index=True)[columns] if tables else None


def pykan_excerpt(
    predictor: Predictor, graphs: GraphDataset, layer: str, output: int = 0, inputs: int = 4
) -> tuple["KAN", list[int]]:
    """Export a few curves of one output channel of a KAN layer to pykan, to plot and fit them.

    pykan draws a figure and runs a search for every curve, and a full layer has thousands.

    Args:
        predictor: The loaded run.
        graphs: The samples whose activations determine the range that pykan plots and fits.
        layer: The layer name, as in :func:`kan_curves`.
        output: The index of the output channel.
        inputs: The number of curves to export, in descending order of spline variance.

    Returns:
        The pykan model, and the layer's input channel index for each of its inputs.

    Raises:
        ConfigError: If ``layer`` is unknown, or ``output`` or ``inputs`` is out of range.
        DataError: If ``graphs`` produces fewer than two input rows for the layer.
    """
    layers = _find_kan_layers(predictor.model)
    if layer not in layers:
        raise ConfigError(f"unknown KAN layer {layer!r}; available: {', '.join(layers) or 'none'}")
    kan_layer = layers[layer]
    if not 0 <= output < kan_layer.out_features or inputs < 1:
        raise ConfigError(
            f"expected inputs >= 1 and 0 <= output < {kan_layer.out_features}, "
            f"got inputs={inputs} and output={output}"
        )
    channels = _get_top_variance_indices(_evaluate_splines(kan_layer)[1][output], inputs)
    with record_inputs(kan_layer) as calls:
        predictor.infer(graphs)
    rows = torch.cat([x.reshape(-1, kan_layer.in_features)[:, channels] for (x,) in calls]).float()
    if len(rows) < 2:
        raise DataError(
            f"pykan needs at least 2 input rows for layer {layer!r}, got {len(rows)}; "
            "pass more samples in graphs"
        )
    model = to_pykan_model([_slice_layer(kan_layer, output, channels)])
    model(rows[:: 1 + (len(rows) - 1) // _MAX_ROWS].cpu())
    return model, channels.tolist()


def _find_kan_layers(model: nn.Module) -> dict[str, KANLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, KANLinear)}


@torch.no_grad()
def _evaluate_splines(layer: KANLinear) -> tuple[Tensor, Tensor]:
    """Return points across the splines' support, and the values ``[outputs, inputs, points]``."""
    low, high = layer.grid_range
    margin = SPLINE_DEGREE * (high - low) / layer.grid_size
    x = torch.linspace(low - margin, high + margin, _POINT_COUNT).to(layer.base_weight)
    grid = Grid.uniform(layer.grid_size, layer.grid_range, like=x)
    basis = evaluate_spline(grid.compute_offsets(x.unsqueeze(1))).squeeze(2)
    splines = torch.einsum("pk,oki,oi->oip", basis, layer.spline_weight, layer.spline_scale)
    return x.cpu(), splines.cpu()


def _get_top_variance_indices(curves: Tensor, count: int) -> Tensor:
    return curves.std(dim=1).argsort(descending=True)[:count]


def _tabulate_top_curves(layer: KANLinear, count: int) -> pd.DataFrame:
    x, splines = _evaluate_splines(layer)
    indices = _get_top_variance_indices(splines.flatten(0, 1), count)
    spline = splines.flatten(0, 1)[indices]
    y = spline + layer.base_weight.detach().cpu().flatten()[indices, None] * nn.functional.silu(x)
    outputs, inputs = divmod(indices.repeat_interleave(len(x)).numpy(), layer.in_features)
    points = {"x": x.repeat(len(indices)), "y": y.flatten(), "spline": spline.flatten()}
    return pd.DataFrame({"input": inputs, "output": outputs, **points})


def _slice_layer(layer: KANLinear, output: int, channels: Tensor) -> KANLinear:
    with preserve_random_state():
        sliced_layer = KANLinear(len(channels), 1, layer.grid_size, layer.grid_range)
    weights = layer.state_dict()
    sliced_layer.load_state_dict(
        {name: weight[[output]][..., channels] for name, weight in weights.items()}
    )
    return sliced_layer
