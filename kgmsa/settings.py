"""Settings: frozen dataclasses that reject unknown keys, loaded from files and overrides."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
import yaml

from kgmsa.errors import ConfigError, KgmsaError
from kgmsa.utils.decoding import read_text
from kgmsa.utils.paths import AnyPath

T = TypeVar("T")

Count = Annotated[int, pydantic.Field(gt=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**32)]
#: Parses the string ``a,b`` as a list.
CommaSeparated = pydantic.BeforeValidator(
    lambda value: [item.strip() for item in value.split(",")] if isinstance(value, str) else value
)

#: ``{"model.gamma": 0.5}``, ``{"model": {"gamma": 0.5}}`` or ``["model.gamma=0.5"]``.
Overrides = Mapping[str, Any] | Iterable[str]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def settings(cls: type[T]) -> type[T]:
    """Make ``cls`` a frozen dataclass that validates its values and rejects unknown keys."""
    validation_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    return cast(type[T], pydantic.dataclasses.dataclass(cls, frozen=True, config=validation_config))


@settings
class NoSettings:
    """The settings of a component that has none."""


#: Building an adapter takes longer than validating a few values.
_get_type_adapter: Callable[..., pydantic.TypeAdapter[Any]] = lru_cache(256)(pydantic.TypeAdapter)


def parse_settings(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build the dataclass ``cls`` from ``values``; raise ``ConfigError`` for an invalid key."""
    try:
        return _get_type_adapter(cls).validate_python(values)
    except pydantic.ValidationError as error:
        raise ConfigError(_describe_validation_error(error, cls, prefix)) from error


def _describe_validation_error(error: pydantic.ValidationError, cls: type, prefix: str) -> str:
    details = error.errors()[0]
    key = prefix + ".".join(map(str, details["loc"]))
    if details["type"] == "unexpected_keyword_argument":
        field_names = _get_field_names(cls, details["loc"][:-1])
        if field_names is None:
            return f"unknown setting {key!r}"
        valid_keys = ", ".join(field_names) or "none"
        return f"unknown setting {key!r}; valid keys at that level: {valid_keys}"
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    return f"setting {key!r} cannot be {details['input']!r}: {details['msg']}"


def _get_field_names(cls: Any, path: tuple[int | str, ...]) -> list[str] | None:
    """Return the fields of the dataclass at ``path``; ``None`` within a container or a union."""
    if not dataclasses.is_dataclass(cls):
        return None
    types = {field.name: field.type for field in dataclasses.fields(cls)}
    return _get_field_names(types.get(str(path[0])), path[1:]) if path else list(types)


def as_dict(instance: Any) -> dict[str, Any]:
    """Convert a dataclass or a dict to nested JSON types, equal to its deserialized copy."""
    # dataclasses.asdict would deep-copy every leaf, such as each entry of a lexicon.
    return json.loads(json.dumps(instance, default=_encode_dataclass))


def _encode_dataclass(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        raise ConfigError(
            f"a setting cannot be saved as JSON: got the {type(value).__name__} {value!r:.80}; "
            "use numbers, strings, lists and mappings"
        )
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested or dotted mappings; later layers take precedence, key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten_settings(layer):
            *parents, leaf = key.split(".")
            section = merged
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            section[leaf] = value
    return merged


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of every leaf."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def describe_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe each setting whose value differs."""
    before, after = dict(flatten_settings(old)), dict(flatten_settings(new))
    return [
        f"{key} was {before.get(key)!r}, now {after.get(key)!r}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ]


def reject_changes(
    directory: Path,
    subject: str,
    changes: Sequence[str],
    error_class: type[KgmsaError] = ConfigError,
) -> None:
    """Raise ``error_class`` if there are ``changes`` to the ``subject`` saved in ``directory``."""
    if changes:
        raise error_class(
            f"{directory} was created with different {subject} ({'; '.join(changes)}); "
            f"use the same {subject}, or another output directory"
        )


def get_config_file(source: Any) -> Any:
    """Return the best config file if ``source`` is the result of ``tune``, otherwise ``source``."""
    file = getattr(source, "config", None)
    return file if isinstance(file, Path) else source


def load_user_config(
    file: AnyPath | None,
    overrides: Overrides | None,
    options: Mapping[str, Any],
    named_sections: Iterable[str] = (),
) -> dict[str, Any]:
    """Merge a user's YAML or JSON file, then ``KEY=VALUE`` overrides, then named options.

    For each of ``named_sections``, ``section: x`` is short for ``section.name: x``.
    """
    file = get_config_file(file)
    file_values = _load_yaml(read_text(Path(file)), os.fspath(file)) or {} if file else {}
    if not isinstance(file_values, Mapping):
        raise ConfigError(
            f"config file {file} must contain a mapping of settings, such as 'epochs: 3'"
        )
    if not isinstance(overrides, Mapping):
        overrides = dict(
            map(_split_assignment, [overrides] if isinstance(overrides, str) else overrides or ())
        )
    explicit_options = {key: value for key, value in options.items() if value is not None}
    shorthand_keys = {section: f"{section}.name" for section in named_sections}
    layers = map(flatten_settings, (file_values, overrides, explicit_options))
    return merge_settings(
        *({shorthand_keys.get(key, key): value for key, value in layer} for layer in layers)
    )


def _split_assignment(assignment: str) -> tuple[str, Any]:
    key, separator, value = assignment.partition("=")
    if not separator:
        raise ConfigError(f"an override (--set) must have the form KEY=VALUE, got {assignment!r}")
    return key.strip(), _load_yaml(value, f"the value of {key}")


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would silently keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in (key for key in keys if keys.count(key) > 1):
            raise yaml.YAMLError(f"a mapping contains the key {key!r} twice")
        return super().construct_mapping(node, deep)


# YAML 1.1 parses 1e-3 as a string, which would be passed unconverted to a layer's options.
_UniqueKeyLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _construct_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Any:
    """Keep ``1_1``, ``010``, ``0x1`` and ``1:30`` as strings; YAML 1.1 parses them as numbers."""
    if re.search(r"[_:]|^[-+]?0[\dbx]", node.value):
        return node.value
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:int", _construct_number)
_UniqueKeyLoader.add_constructor("tag:yaml.org,2002:float", _construct_number)


def _load_yaml(source: str, name: str) -> Any:
    try:
        return yaml.load(source, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a date that does not exist
        raise ConfigError(f"{name} is not valid YAML: {error}") from error
