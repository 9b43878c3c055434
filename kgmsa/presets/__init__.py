"""Per-dataset training presets and published scores of the built-in models."""

from copy import deepcopy
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from kgmsa.settings import merge_settings


def load_preset(model: str, dataset: str, has_clips: bool = False) -> dict[str, Any]:
    """Return the training settings of ``model`` for ``dataset``; empty if it has none.

    With ``has_clips``, they include those for features extracted from sound or video files.
    """
    budget = _get_baseline_budget(dataset) if model in _load_yaml("baselines") else {}
    presets = _load_dataset_presets(model)
    model_settings = (presets.get(name, {}).get("settings", {}) for name in ("default", dataset))
    clip_settings = presets.get(dataset, {}).get("clip_settings", {}) if has_clips else {}
    return merge_settings(budget, *model_settings, clip_settings)


def get_published_scores(model: str, dataset: str) -> dict[str, float]:
    """Return the published test scores of ``model`` on ``dataset`` by metric; empty if none."""
    return _load_dataset_presets(model).get(dataset, {}).get("published", {})


def load_study_definitions(model: str) -> dict[str, Any]:
    """Return a model's ``ablations`` and ``search_space``; empty if it has none."""
    return _load_yaml(f"{model}.studies")


def _get_baseline_budget(dataset: str) -> dict[str, Any]:
    """Return MMKT's ``batch_size`` and ``epochs``, so that baselines train for as many steps."""
    settings = load_preset("mmkt", dataset)
    return {key: settings[key] for key in ("batch_size", "epochs")}


def _load_dataset_presets(model: str) -> dict[str, Any]:
    return _load_yaml(model) or _load_yaml("baselines").get(model, {})


def _load_yaml(name: str) -> dict[str, Any]:
    return deepcopy(_parse_yaml(name))


@cache
def _parse_yaml(name: str) -> dict[str, Any]:
    file = files(__package__).joinpath(f"{name}.yaml")
    return yaml.safe_load(file.read_bytes()) if file.is_file() else {}
