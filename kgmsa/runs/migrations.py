"""The values that earlier releases used for the settings that were added after them.

A run's saved config has every setting of the release that wrote it, so a missing key means that
the run predates the setting. List a new setting here if its default changes the result.
"""

from collections.abc import Mapping
from typing import Any

from kgmsa.settings import flatten_settings, merge_settings

#: The ``model.*`` settings that earlier run formats lack, by model name.
LEGACY_MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "tfn": {"revision": 1, "lstm_channels": 128},
    "lmf": {"revision": 1, "lstm_channels": 128},
    "mult": {"revision": 1, "future_mask": False},
    "misa": {"revision": 1},
    "mmim": {"revision": 1},
    "hfm": {"revision": 1},
    "att-bert": {"revision": 1},
    "tcmcl": {"channel_embeddings": False},
}


def migrate_config(saved_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``saved_config`` with the legacy value of each setting that it lacks."""
    config = dict(saved_config)
    if isinstance(model := config.get("model"), Mapping):
        config["model"] = {**LEGACY_MODEL_SETTINGS.get(str(model.get("name")), {}), **model}
    return config


def migrate_flat_config(saved_config: Mapping[str, Any]) -> dict[str, Any]:
    """Apply :func:`migrate_config` to the dotted keys that a study or search saves."""
    # Nesting drops a key that is a prefix of another, as `init_from` is of `init_from.created`.
    return {**dict(flatten_settings(migrate_config(merge_settings(saved_config)))), **saved_config}
