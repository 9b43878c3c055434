"""The hyperparameter search space of ``tune``."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from kgmsa.errors import ConfigError
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.experiments.variants import get_study_definition, prefix_errors
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.object_settings import serialize_model_setting
from kgmsa.schema import TEXT
from kgmsa.settings import flatten_settings, load_user_config, parse_settings, settings
from kgmsa.training.optimizer import LORA_LR_FACTOR
from kgmsa.utils.logging import logger

#: Searched for every model, in addition to the model-specific space.
_COMMON_SPACE = {
    "learning_rate": {"low": 1e-4, "high": 3e-3, "log": True},
    "encoder.learning_rate": {"low": 1e-5, "high": 2e-4, "log": True},
    "weight_decay": {"low": 1e-4, "high": 0.1, "log": True},
}
#: Tuning these would overfit the seed, or produce metrics that are not comparable.
_UNTUNABLE_KEYS = "seed", "select_by", "task", "model", "model.name"


@settings
class _Range:
    low: int | float
    high: int | float
    log: bool = False


def build_search_space(
    options: ExperimentOptions,
    base_config: TrainConfig,
    space: str | Path | Mapping[str, Any] | None,
) -> dict[str, BaseDistribution]:
    """Return each setting's distribution, excluding the settings specified by the user."""
    if space is None:
        specs = dict(_flatten_space(_COMMON_SPACE)) | dict(
            _flatten_space(get_study_definition(base_config, "search_space") or {})
        )
        if base_config.init_from:  # another architecture would discard the loaded weights
            specs = {
                key: spec
                for key, spec in specs.items()
                if key == "model.dropout" or not key.startswith("model.")
            }
        if base_config.encoder.freeze or TEXT not in base_config.modalities:
            del specs["encoder.learning_rate"]
        elif base_config.encoder.lora_rank:
            rates = specs["encoder.learning_rate"]
            bounds = {key: LORA_LR_FACTOR * rates[key] for key in ("low", "high")}
            specs["encoder.learning_rate"] = rates | bounds
    else:
        specs = dict(
            _flatten_space(
                space if isinstance(space, Mapping) else load_user_config(space, None, {})
            )
        )
    for key in sorted(specs.keys() & dict(flatten_settings(options.user_config)).keys()):
        logger.info(f"not tuning {key}: it is set explicitly")
        del specs[key]
    if not specs:
        raise ConfigError("the search space has no setting to tune; explicit settings are excluded")
    with prefix_errors("the search space"):
        return {key: _create_distribution(options, key, specs[key]) for key in sorted(specs)}


def _flatten_space(space: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in space.items():
        if isinstance(value, Mapping) and not {"low", "high"} & set(value):
            yield from _flatten_space(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _create_distribution(options: ExperimentOptions, key: str, values: Any) -> BaseDistribution:
    if key in _UNTUNABLE_KEYS:
        raise ConfigError(f"{key} cannot be tuned")
    if isinstance(values, list | tuple) and key.startswith("model."):
        values = [serialize_model_setting(key.removeprefix("model."), value) for value in values]
    if isinstance(values, Mapping):
        distribution = _create_range_distribution(
            key, parse_settings(_Range, values, prefix=f"{key}.")
        )
        values = distribution.low, distribution.high
    elif isinstance(values, list | tuple) and values and all(map(_is_scalar, values)):
        distribution = CategoricalDistribution(values)
    else:
        raise ConfigError(f"{key} needs a list of scalars or a low/high range, got {values!r}")
    for value in values:
        options.resolve_config({key: value})
    return distribution


def _create_range_distribution(key: str, bounds: _Range) -> BaseDistribution:
    if bounds.low >= bounds.high or (bounds.log and bounds.low <= 0):
        raise ConfigError(
            f"{key} requires low < high, and low > 0 if log is true; "
            f"got low={bounds.low}, high={bounds.high}, log={bounds.log}"
        )
    is_integer = isinstance(bounds.low, int) and isinstance(bounds.high, int)
    return (IntDistribution if is_integer else FloatDistribution)(
        bounds.low, bounds.high, log=bounds.log
    )


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)
