"""Parse the ``class_weights`` setting, and fit the weights on the training labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator

from kgmsa.errors import ConfigError
from kgmsa.schema import Task
from kgmsa.settings import flatten_settings

#: YAML parses these mapping keys as booleans.
_YAML_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def _parse_setting(value: Any) -> Any:
    if value is None or value == "balanced":
        return value
    try:
        if isinstance(value, Mapping):
            # Merging settings nests a class name that contains a dot.
            return {name: _parse_weight(weight) for name, weight in flatten_settings(value)}
        return tuple(map(_parse_weight, value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        raise ValueError(
            "class_weights must be 'balanced', or a positive number per class as a list or as a "
            f"mapping from class names, got {value!r}"
        ) from None


def _parse_weight(value: Any) -> float:
    if not 0 < (weight := float(value)) < math.inf:
        raise ValueError(weight)
    return weight


ClassWeightsSetting = Annotated[
    Literal["balanced"] | tuple[float, ...] | dict[str, float] | None,
    BeforeValidator(_parse_setting),
]


@dataclass(frozen=True)
class ClassWeights:
    """Class weights, scaled so that their mean over the training samples is 1.

    That keeps the task loss's scale relative to a model's other losses.

    Args:
        values: The factor of each class's losses, ``[classes]``. In a multilabel task, each label
            has a negative and a positive class: ``[labels, 2]``.
        priors: Each class's fraction of the training samples' total weight, with the same shape.
    """

    values: np.ndarray
    priors: np.ndarray

    @classmethod
    def fit(cls, setting: ClassWeightsSetting, task: Task, labels: np.ndarray) -> Self | None:
        """Return the weights for the training ``labels``; ``None`` if ``setting`` is ``None``."""
        if setting is None:
            return None
        if task.is_regression:
            raise ConfigError(
                f"class_weights requires classes, but the labels are {task}; remove it, or "
                "classify the labels by sign with task=classification"
            )
        if task.multilabel:
            counts = np.stack([(labels == 0).sum(axis=0), (labels == 1).sum(axis=0)], axis=1)
        else:
            counts = np.bincount(labels.astype(int), minlength=len(task.classes))
        if setting == "balanced":
            # A class without samples is weighted like the rarest one, in case of unimodal labels.
            rarest_count = np.where(counts, counts, len(labels)).min(axis=-1, keepdims=True)
            values = 1 / np.maximum(counts, rarest_count)
        else:
            values = _order_by_class(setting, task)
            values = np.stack([np.ones_like(values), values], axis=1) if task.multilabel else values
        values = values * len(labels) / (values * counts).sum(axis=-1, keepdims=True)
        return cls(values, values * counts / len(labels))

    def select_label(self, index: int) -> Self:
        """Return the weights of one label of a multilabel task, as those of two classes."""
        return type(self)(self.values[index], self.priors[index])


def _order_by_class(weights: tuple[float, ...] | dict[str, float], task: Task) -> np.ndarray:
    values: list[float | None] = list(weights) if isinstance(weights, tuple) else []
    if isinstance(weights, dict):
        by_key = {name.casefold(): weight for name, weight in weights.items()}
        for name in task.classes:
            key = name.casefold()
            key = key if key in by_key else _YAML_BOOLEANS.get(key, key)
            values.append(weights.get(name, by_key.get(key)))
    if len(weights) != len(task.classes) or None in values:
        raise ConfigError(
            f"class_weights must have one weight for each of the {task}, got {weights}"
        )
    return np.array(values)
