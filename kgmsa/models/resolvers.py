"""Resolve the layer settings of a model's config to kgmsa, PyG or user-defined layers."""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from pydantic import PlainValidator
from pydantic_core import PydanticCustomError
from torch import nn
from torch_geometric.nn import FiLMConv, HANConv, MessagePassing

from kgmsa.errors import ConfigError, KgmsaError
from kgmsa.nn import Relation, RelationConvs, convolve
from kgmsa.nn.conv.adapters import EdgeTypeConvs, RelationalConv, convolve_hetero
from kgmsa.registry import (
    FUSION_LAYERS,
    HETERO_CONVS,
    KNOWLEDGE_LAYERS,
    READOUTS,
    REGISTRY_BY_MODEL_KEY,
    Registry,
)
from kgmsa.schema import EdgeType
from kgmsa.utils.pyg_templates import discard_stale_modules
from kgmsa.utils.references import resolve_options


def _validate_layer(value: object) -> str | type:
    if not isinstance(value, str | type):
        raise PydanticCustomError("layer_type", "Input should be a layer's name or class")
    return value


#: A layer setting: a registered name, the name of a PyG class, ``module:Class``, or a class.
Layer = Annotated[str | type, PlainValidator(_validate_layer)]
Options = Mapping[str, Any]

_CHANNEL_PARAMETERS = {"channels", "in_channels", "out_channels"}
_LIBRARY_MODULES = "torch_geometric.", "kgmsa."
_BIPARTITE_REQUIREMENT = "it must accept a bipartite graph, with x as a (source, target) pair"


class _IncompatibleLayerError(Exception):
    """A layer is incompatible with the setting that selects it. The message is the reason."""


class _OptionsError(ConfigError):
    """A constructor argument is unknown or missing."""


def create_knowledge_layer(
    layer: str | type, options: Options, channels: int, count_relations: Callable[[], int]
) -> nn.Module:
    """Create a layer for :func:`~kgmsa.nn.convolve` with ``channels`` inputs and outputs.

    ``count_relations`` applies the transforms, so it is called only for a relational layer.
    """
    with _resolve_layer_class(KNOWLEDGE_LAYERS, layer) as layer_class:
        _reject_heterogeneous(layer_class)
        arguments = _get_conv_arguments(channels) | {"edge_dim": 1}
        if _needs_edge_type(layer_class):
            arguments["num_relations"] = count_relations()
        conv = _instantiate_layer(layer_class, options, **arguments)
        x, edge_index = torch.zeros(2, channels), torch.tensor([[0, 1], [1, 0]])
        edge_type = torch.zeros(2, dtype=torch.long)
        out = convolve(conv.eval(), x, edge_index, torch.ones(2), edge_type)
        _check_output_shape(out, channels)
    return conv.train()


def create_fusion_layer(
    layer: str | type,
    options: Options,
    channels: int,
    modalities: Sequence[str],
    relations: Sequence[Relation],
    **defaults: Any,
) -> nn.Module:
    """Create a layer that maps features by modality and edges by relation to target features.

    A ``MessagePassing`` class is instantiated once for each relation.
    """
    with _resolve_layer_class(FUSION_LAYERS, layer) as layer_class:
        if not issubclass(layer_class, MessagePassing):
            defaults |= {"channels": channels, "modalities": modalities, "relations": relations}
            return _instantiate_layer(layer_class, options, **defaults)
        _reject_heterogeneous(layer_class)
        if _needs_edge_type(layer_class):
            raise _IncompatibleLayerError(
                "it requires edge_type, but each fusion layer receives the edges of one relation; "
                "use it as model.knowledge, or as model.conv with model='hetero-gnn'"
            )
        convs = {
            relation: _create_bipartite_conv(layer_class, options, channels, operator.call)
            for relation in relations
        }
    return RelationConvs(convs).train()


def create_hetero_conv(
    layer: str | type,
    options: Options,
    channels: int,
    metadata: tuple[list[str], list[EdgeType]],
    heads: int,
) -> nn.Module:
    """Create a layer for :func:`~kgmsa.nn.conv.adapters.convolve_hetero`."""
    node_types, edge_types = metadata
    defaults = {"heads": heads, "edge_dim": 1}
    with _resolve_layer_class(HETERO_CONVS, layer) as layer_class:
        if layer_class is HANConv:
            raise _IncompatibleLayerError(
                "its semantic attention averages over all nodes of a batch, so a prediction would "
                "depend on the other samples; use HGTConv, or GATConv for attention by edge type"
            )
        arguments = _get_conv_arguments(channels) | defaults
        if _is_heterogeneous(layer_class):
            conv = _instantiate_layer(layer_class, options, **arguments, metadata=metadata)
        elif _is_relational(layer_class):
            conv = RelationalConv(
                _instantiate_layer(layer_class, options, **arguments, num_relations=len(edge_types))
            )
        else:
            convs = {
                edge_type: _create_bipartite_conv(
                    layer_class, options, channels, _convolve_with_unit_weights, **defaults
                )
                for edge_type in edge_types
            }
            conv = EdgeTypeConvs(convs)
        outputs = convolve_hetero(
            conv.eval(),
            {node_type: torch.zeros(2, channels) for node_type in node_types},
            {edge_type: torch.tensor([[0, 1], [1, 0]]) for edge_type in edge_types},
            {edge_type: torch.ones(2) for edge_type in edge_types},
        )
        for out in outputs.values():
            _check_output_shape(out, channels)
    return conv.train()


def create_readout(layer: str | type, options: Options, channels: int) -> nn.Module:
    """Create a PyG aggregation with ``channels`` inputs and outputs."""
    with _resolve_layer_class(READOUTS, layer) as layer_class:
        if issubclass(layer_class, MessagePassing):
            raise _IncompatibleLayerError("it is a convolution; a readout must be an Aggregation")
        # In PyG's aggregations, an optional channel parameter is not the input size.
        required = _CHANNEL_PARAMETERS.intersection(_list_required_parameters(layer_class))
        readout = _instantiate_layer(layer_class, options, **dict.fromkeys(required, channels))
        _check_output_shape(
            readout.eval()(torch.zeros(2, channels), torch.arange(2), dim_size=2), channels
        )
    return readout.train()


def check_options(component_class: type, options: Options) -> None:
    """Raise ``ConfigError`` unless ``options`` are valid and sufficient keyword arguments."""
    name, parameters = component_class.__name__, inspect.signature(component_class).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in options.keys() - parameters:
            valid_options = ", ".join(parameters) or "none"
            raise _OptionsError(f"{name} has no option {option!r}; valid options: {valid_options}")
    if missing := [key for key in _list_required_parameters(component_class) if key not in options]:
        raise _OptionsError(f"{name} requires the option(s) {', '.join(map(repr, missing))}")


@contextmanager
def annotate_options_errors(setting: str) -> Iterator[None]:
    """Add ``setting``, which takes the options, to an error from :func:`check_options`."""
    try:
        yield
    except _OptionsError as error:
        raise ConfigError(f"{error}; set options in {setting}") from None


def _create_bipartite_conv(
    layer_class: type, options: Options, channels: int, call: Callable[..., Any], **defaults: Any
) -> nn.Module:
    # Equal source and target indices are different nodes, so self-loops would be wrong.
    arguments = _get_conv_arguments(channels) | {"add_self_loops": False} | defaults
    x_pair = torch.zeros(3, channels), torch.zeros(2, channels)
    try:
        conv = _instantiate_layer(layer_class, options, **arguments)
        out = call(conv.eval(), x_pair, torch.tensor([[2], [1]]))
    except Exception as error:
        error.add_note(_BIPARTITE_REQUIREMENT)
        raise
    _check_output_shape(out, channels)
    return conv


def _convolve_with_unit_weights(
    conv: nn.Module, x_pair: Any, edge_index: torch.Tensor
) -> torch.Tensor:
    return convolve(conv, x_pair, edge_index, torch.ones(edge_index.size(1)))


def _is_heterogeneous(layer_class: Any) -> bool:
    return (
        "metadata" in inspect.signature(layer_class).parameters
        or "x_dict" in inspect.signature(layer_class.forward).parameters
    )


def _is_relational(layer_class: Any) -> bool:
    return (
        "num_relations" in inspect.signature(layer_class).parameters
        or "edge_type" in inspect.signature(layer_class.forward).parameters
    )


def _needs_edge_type(layer_class: type) -> bool:
    # FiLMConv keeps its default num_relations=1, because saved runs have weights of that shape.
    return _is_relational(layer_class) and layer_class is not FiLMConv


def _reject_heterogeneous(layer_class: type) -> None:
    if _is_heterogeneous(layer_class):
        raise _IncompatibleLayerError(
            "it is a heterogeneous layer, which takes x_dict and edge_index_dict; "
            "use it as model.conv with model='hetero-gnn' (--model hetero-gnn)"
        )


def _get_conv_arguments(channels: int) -> dict[str, Any]:
    return dict.fromkeys(_CHANNEL_PARAMETERS, channels) | {"concat": False}


def _list_required_parameters(component_class: type) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(component_class).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _instantiate_layer(layer_class: type, options: Options, **defaults: Any) -> nn.Module:
    """Call ``layer_class`` with ``options``, and with the ``defaults`` that it accepts."""
    parameters = inspect.signature(layer_class).parameters
    arguments = {key: defaults[key] for key in parameters if key in defaults} | resolve_options(
        options
    )
    check_options(layer_class, arguments)
    # RGCNConv would silently ignore the edges of the remaining relations.
    if "num_relations" in options and options["num_relations"] < defaults.get("num_relations", 0):
        raise _IncompatibleLayerError(
            f"num_relations={options['num_relations']}, "
            f"but the graph has {defaults['num_relations']} edge types"
        )
    return layer_class(**arguments)


def _check_output_shape(out: torch.Tensor, channels: int) -> None:
    if (shape := getattr(out, "shape", None)) != (2, channels):
        raise _IncompatibleLayerError(
            f"the layer must return shape {[2, channels]} for 2 nodes, "
            f"got {type(out).__name__ if shape is None else list(shape)}"
        )


@contextmanager
def _resolve_layer_class(registry: Registry, layer: str | type) -> Iterator[type]:
    name = layer if isinstance(layer, str) else layer.__name__
    layer_class = registry[layer] if isinstance(layer, str) else layer
    if isinstance(layer_class, type):
        discard_stale_modules(layer_class)
    model_key = next(key for key, value in REGISTRY_BY_MODEL_KEY.items() if value is registry)
    with (
        annotate_options_errors(f"model.{model_key}_options"),
        annotate_build_errors(layer_class, f"cannot use {name} as the {registry.kind}"),
    ):
        yield layer_class


@contextmanager
def annotate_build_errors(component_class: type, context: str) -> Iterator[None]:
    """Add ``context`` to an error from building a layer or transform.

    A class of kgmsa or PyG fails because of the settings, so its error becomes a ``ConfigError``.
    A user's class may have a bug, so its error keeps its type and gets a note.
    """
    try:
        yield
    except _IncompatibleLayerError as error:
        raise ConfigError(f"{context}: {error}") from None
    except KgmsaError:
        raise
    except Exception as error:
        if component_class.__module__.startswith(_LIBRARY_MODULES):
            reasons = [*getattr(error, "__notes__", ()), f"{type(error).__name__}: {error}"]
            raise ConfigError(f"{context}: {'; '.join(reasons)}") from error
        error.add_note(context)
        raise
