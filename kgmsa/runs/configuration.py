"""Resolve user settings into a complete training config."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from kgmsa.data import Store
from kgmsa.errors import ConfigError
from kgmsa.features.pretrained import resolve_model_name
from kgmsa.presets import load_preset
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.inherited_settings import load_inherited_settings
from kgmsa.runs.object_settings import serialize_model_settings, serialize_objects
from kgmsa.runs.run import Run
from kgmsa.schema import SOUND, TEXT, VIDEO
from kgmsa.settings import (
    Overrides,
    as_dict,
    describe_differences,
    flatten_settings,
    load_user_config,
    merge_settings,
    parse_settings,
    reject_changes,
)
from kgmsa.utils.paths import AnyPath

DEFAULT_MODEL = "mmkt"
#: These runtime settings do not affect the result, so they may differ when a run is resumed.
_RUNTIME_KEYS = "activation_checkpointing", "checkpoint_minutes", "compile", "tracker"


def merge_user_config(
    file: AnyPath | None = None, overrides: Overrides | None = None, **options: Any
) -> dict[str, Any]:
    """Merge the user's training settings; ``model: x`` and ``encoder: x`` set the ``name`` key."""
    return serialize_objects(
        load_user_config(file, overrides, options, named_sections=("model", "encoder"))
    )


def resolve_config(
    store: Store, user_config: dict[str, Any], allow_code: bool = False
) -> TrainConfig:
    """Merge the store's defaults, the preset, the ``init_from`` settings and ``user_config``."""
    inherited_settings = load_inherited_settings(store, user_config, allow_code)
    user_config = merge_settings(inherited_settings, user_config)
    store_defaults = {
        "encoder.name": store.settings["encoder"],
        "modalities": [TEXT, *store.inputs],
    }
    model_name = str(user_config.get("model", {}).get("name", DEFAULT_MODEL))
    has_clips = any({SOUND, VIDEO} & set(inputs.media_types) for inputs in store.inputs.values())
    return _parse_with_defaults(
        merge_settings(
            store_defaults,
            load_preset(model_name, store.name, has_clips),
            user_config,
            {"model.name": model_name},
        )
    )


def _parse_with_defaults(values: dict[str, Any]) -> TrainConfig:
    """Validate ``values`` and record the model's defaults, which later releases may change."""
    config = parse_settings(TrainConfig, values)
    # A default may be a class.
    model_settings = serialize_model_settings(asdict(config.parse_model_settings()))
    return replace(
        config,
        model={"name": config.model_name} | as_dict(model_settings),
        encoder=replace(config.encoder, name=resolve_model_name(config.encoder.name)),
        modalities=config.model_class.modalities_among(config.modalities),
    )


def resolve_resume_config(run: Run, user_config: dict[str, Any]) -> TrainConfig:
    """Merge ``user_config`` into the config of ``run``; reject changes that affect the result."""
    if user_config.get("model", {}).get("name", run.config.model_name) != run.config.model_name:
        raise ConfigError(f"cannot resume {run.path}: its model is {run.config.model_name}")
    saved_config = as_dict(run.config)
    config = _parse_with_defaults(merge_settings(saved_config, user_config))
    changes = describe_differences(
        filter_result_affecting_keys(saved_config), filter_result_affecting_keys(as_dict(config))
    )
    reject_changes(run.path, "settings", changes)
    return config


def filter_result_affecting_keys(
    settings: Mapping[str, Any], *extra_excluded: str
) -> dict[str, Any]:
    """Return ``settings`` with dotted keys, without the runtime keys and ``extra_excluded``."""
    excluded_keys = *_RUNTIME_KEYS, *extra_excluded
    return {key: value for key, value in flatten_settings(settings) if key not in excluded_keys}
