"""The steps from a store to an initialized model, which ``train`` and ``from_store`` share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tokenizers import Tokenizer
from torch import nn

from kgmsa.data import Store
from kgmsa.data.dataset import Transform
from kgmsa.data.inputs import ModalityStatistics
from kgmsa.data.missing_modality import detect_presence_leakage
from kgmsa.errors import ConfigError, DataError
from kgmsa.features.pretrained import load_tokenizer
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models.sequences import NamedEmbedding
from kgmsa.models.spec import ModelSpec
from kgmsa.models.utterances import check_encoder_is_bidirectional
from kgmsa.schema import MODALITIES, TEXT
from kgmsa.utils.paths import AnyPath

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def open_store(store: AnyPath) -> Store:
    """Return ``store``, or the store at that path."""
    return store if isinstance(store, Store) else Store(store)


def list_modalities(store: Store, modalities: str | Sequence[str] | None) -> list[str]:
    """Return ``modalities`` in canonical order; by default all that ``store`` has."""
    if modalities is None:
        modalities = [TEXT, *store.inputs]
    names = modalities.replace(",", " ").split() if isinstance(modalities, str) else modalities
    if not names or not set(names) <= set(MODALITIES):
        raise ConfigError(
            f"modalities must be a subset of {','.join(MODALITIES)}, got {modalities!r}"
        )
    return [name for name in MODALITIES if name in names]


def select_inputs(
    store: Store, modalities: Sequence[str], allow_informative_absence: bool
) -> dict[str, ModalityStatistics]:
    """Return the statistics of the non-text ``modalities``; raise if one is absent or leaks."""
    names = [modality for modality in modalities if modality != TEXT]
    for modality in names:
        if modality not in store.inputs:
            available = ", ".join([TEXT, *store.inputs])
            raise ConfigError(
                f"store {store.path} has no {modality}; available modalities: {available}"
            )
        if (
            not store.samples.sequences[modality]
            .sizes[store.samples.get_split_indices("train")]
            .any()
        ):
            raise DataError(f"no training sample has {modality}; remove it from modalities")
        leak_description = detect_presence_leakage(store.samples, store.task, modality)
        if leak_description and not allow_informative_absence:
            raise DataError(
                f"{leak_description}; add the missing data, remove {modality} from modalities, "
                "or set allow_informative_absence=true"
            )
    return {modality: store.inputs[modality] for modality in names}


def initialize_embeddings(
    module: nn.Module, encoder: TextEncoder | None, tokenizer: Tokenizer
) -> None:
    """Initialize each ``NamedEmbedding`` of ``module`` from ``encoder``, unless it is ``None``."""
    for layer in module.modules():
        if encoder and isinstance(layer, NamedEmbedding):
            layer.initialize_from_encoder(encoder, tokenizer)


def create_module_from_store(
    create_module: Callable[[ModelSpec, TextEncoder | None], ModuleT],
    store: Store,
    modalities: Sequence[str],
    encoder_name: str | Path | None,
    transform: Transform | None,
    allow_informative_absence: bool,
) -> ModuleT:
    """Return a module in training mode for the graphs of ``store.dataset(split, transform)``."""
    inputs = select_inputs(store, modalities, allow_informative_absence)
    builder = replace(store.builder, inputs=inputs)
    spec = ModelSpec.from_builder(builder, store.task, modalities, [transform] if transform else [])
    encoder = _load_encoder(store, encoder_name) if TEXT in modalities else None
    check_encoder_is_bidirectional(encoder, builder.segments)
    module = create_module(spec, encoder)
    initialize_embeddings(module, encoder, builder.tokenizer)
    return module.train()


def _load_encoder(store: Store, name: str | Path | None) -> TextEncoder:
    if name is not None:
        tokenizer = load_tokenizer(str(name), store.settings["max_tokens"])
        if tokenizer.get_vocab() != store.builder.tokenizer.get_vocab():
            raise ConfigError(
                f"encoder={str(name)!r} has a different vocabulary from "
                f"{store.settings['encoder']}, "
                f"which tokenized {store.path}; run preprocess with that encoder first"
            )
    return TextEncoder.pretrained(str(name or store.settings["encoder"]))
