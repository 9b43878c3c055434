"""Low-rank adaptation (LoRA) of the text encoder, with the layers of ``peft``."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kgmsa.errors import ConfigError
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.runs.config import EncoderConfig, TrainConfig
from kgmsa.utils.device import preserve_random_state
from kgmsa.utils.extras import import_extra

# With a constant alpha, the best learning rate depends little on the rank.
_DEFAULT_ALPHA = 32
_ADAPTER_NAME = "default"


def check_lora_settings(encoder: TextEncoder | None, config: EncoderConfig) -> None:
    """Raise ``ConfigError`` if ``config`` enables LoRA, and it cannot be applied to ``encoder``."""
    if encoder and config.lora_rank:
        _import_peft()
        _select_layers(encoder, config)


class LoraAdapters:
    """A context in which the adapters are the only trainable parameters of ``encoder``.

    On exit they are merged into the encoder's weights, which restores its modules and its
    ``requires_grad`` flags. Without an encoder or ``encoder.lora_rank``, it does nothing.
    """

    def __init__(self, encoder: TextEncoder | None, config: TrainConfig) -> None:
        self._encoder, self._config = encoder, config
        self._adapters: list[_Adapter] = []
        self._frozen_parameters: list[Tensor] = []

    def __enter__(self) -> Self:
        if self._encoder and self._config.encoder.lora_rank:
            self._frozen_parameters = [p for p in self._encoder.parameters() if p.requires_grad]
            self._adapters = _inject_adapters(self._encoder, self._config)
        return self

    def __exit__(self, *_: object) -> None:
        self.merge()

    def merge(self) -> bool:
        """Merge the adapters permanently, and return whether there were any."""
        adapters, self._adapters = self._adapters, []
        for adapter in adapters:
            adapter.merge()
        while self._frozen_parameters:
            self._frozen_parameters.pop().requires_grad_()
        return bool(adapters)

    @contextmanager
    def use_merged_weights(self) -> Iterator[None]:
        """Merge the adapters temporarily, so that validation uses the saved model's rounding."""
        # Subtracting the update again would not restore the weights exactly.
        base_weights = [adapter.merge() for adapter in self._adapters]
        try:
            yield
        finally:
            for adapter, weight in zip(self._adapters, base_weights, strict=True):
                adapter.unmerge(weight)


@dataclass(frozen=True)
class _Adapter:
    """The ``peft`` layer that replaces the linear layer ``name`` of ``transformer``."""

    transformer: nn.Module
    name: str
    lora_layer: Any
    has_fused_gelu: bool

    @torch.no_grad()
    def merge(self) -> Tensor:
        """Install the base layer with merged weights, and return its previous weights."""
        base_layer = self.lora_layer.get_base_layer()
        base_weight = base_layer.weight.data
        self._set_base_weight(base_weight + self.lora_layer.get_delta_weight(_ADAPTER_NAME))
        if self.has_fused_gelu:
            base_layer.apply_gelu = True
        self.transformer.set_submodule(self.name, base_layer)
        return base_weight

    def unmerge(self, base_weight: Tensor) -> None:
        """Revert :meth:`merge`, given its result."""
        self._set_base_weight(base_weight)
        self.install()

    def install(self) -> None:
        """Install the ``peft`` layer; a fused GELU moves after the low-rank update."""
        module = self.lora_layer
        if self.has_fused_gelu:
            module.get_base_layer().apply_gelu = False
            module = nn.Sequential(module, nn.GELU())
        self.transformer.set_submodule(self.name, module)

    def _set_base_weight(self, data: Tensor) -> None:
        weight = self.lora_layer.get_base_layer().weight
        weight.data = data
        torch.autograd.graph.increment_version(weight)  # invalidates oneDNN's cached copy


def _inject_adapters(encoder: TextEncoder, config: TrainConfig) -> list[_Adapter]:
    """Add an adapter to each selected layer, and freeze all other parameters of ``encoder``."""
    peft, settings, transformer = _import_peft(), config.encoder, encoder.transformer
    layers = _select_layers(encoder, settings)
    lora_config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or _DEFAULT_ALPHA,
        lora_dropout=settings.lora_dropout or 0.0,
        target_modules="|".join(map(re.escape, layers)),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    with preserve_random_state():
        torch.manual_seed(config.seed)
        peft.inject_adapter_in_model(lora_config, transformer, _ADAPTER_NAME)
    del transformer.peft_config  # otherwise unpickling the merged model would import peft
    adapters = [
        _Adapter(
            transformer, name, transformer.get_submodule(name), getattr(layer, "apply_gelu", False)
        )
        for name, layer in layers.items()
    ]
    for adapter in adapters:
        adapter.install()
    return adapters


def _select_layers(encoder: TextEncoder, config: EncoderConfig) -> dict[str, nn.Module]:
    """Return the trainable linear layers whose name ends with one of ``lora_targets``."""
    layers: dict[str, nn.Module] = {
        name: layer
        for name, layer in encoder.transformer.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer.weight.requires_grad
    }
    description = f"the {encoder.transformer.config.model_type} text encoder"
    if not layers:
        raise ConfigError(
            f"encoder.lora_rank={config.lora_rank} requires a linear layer with "
            f"requires_grad=True, and {description} has none"
        )
    selected_names = set() if config.lora_targets else set(layers)
    for target in config.lora_targets or ():
        if not (matches := {name for name in layers if f".{name}".endswith(f".{target}")}):
            suffixes = dict.fromkeys(re.sub(r".*\.\d+\.", "", name) for name in layers)
            raise ConfigError(
                f"encoder.lora_targets contains {target!r}, but no linear layer of {description} "
                f"has a name that ends with it; valid names: {', '.join(suffixes)}"
            )
        selected_names |= matches
    return {name: layer for name, layer in layers.items() if name in selected_names}


def _import_peft() -> ModuleType:
    return import_extra("peft", "lora", "encoder.lora_rank")
