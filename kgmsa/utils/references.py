"""Strings that represent Python objects in settings, so that a run stores JSON and no pickle.

``module:Name`` is an importable class or function. ``module:Name@code`` is one that cannot be
imported, with the digest of its code. The suffix ``#state`` marks an object that is used without
being instantiated, such as an instance, with the digest of its data.
"""

import copy
import re
import sys
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

from kgmsa.errors import ConfigError
from kgmsa.utils.logging import logger
from kgmsa.utils.object_digest import compute_code_digest, compute_state_digest

REFERENCE = re.compile(
    r"(?P<module>\w[\w.]*):(?P<name>\w[\w.]*)(?:@(?P<code>[0-9a-f]{8}))?(?:#(?P<state>[0-9a-f]{8}))?"
)

#: The objects that the user has passed in this process, by reference.
_objects_by_reference: dict[str, Any] = {}
#: The arguments of :func:`register`, oldest first.
_registered: list[Any] = []


def register(*objects: Any) -> None:
    """Supply the classes, functions and instances that a run from another process requires.

    They are matched by name, and need no ``allow_code``. An instance must have the same data as in
    training. A class or function whose code has changed is used with a warning.

    Args:
        *objects: The objects that were passed to :func:`~kgmsa.train`.

    Raises:
        ConfigError: If an object is not callable.

    Example:
        >>> kgmsa.register(GatedConv, NearbyWords)
        >>> kgmsa.evaluate("runs/demo-mmkt-1")
    """
    for value in objects:
        if not callable(value):
            raise ConfigError(
                f"register takes classes, functions and callable instances, got {value!r}"
            )
    _registered.extend(map(_copy_object, objects))


def create_reference(value: Any, include_state: bool = False) -> str:
    """Return the reference to ``value``, which resolves to it for the rest of this process."""
    definition = _get_definition(value)
    reference = f"{definition.__module__}:{definition.__qualname__}"
    is_importable = (
        definition.__module__ != "__main__"
        and _find_imported(reference) is definition
        # After a module is reloaded, earlier runs keep the earlier definition.
        and _objects_by_reference.get(reference, definition) is definition
    )
    if not is_importable:
        code_digest = compute_code_digest(definition)
        reference = f"{definition.__module__}:{_get_name(definition)}@{code_digest}"
    if include_state or definition is not value:
        reference += f"#{compute_state_digest(value)}"
    bind_reference(reference, _copy_object(value))
    return reference


def refresh_reference(reference: str) -> str:
    """Return ``reference``, or the reference to its new definition if its module was reloaded."""
    current = _find_imported(reference) if reference in _objects_by_reference else None
    return reference if current is None else create_reference(current)


def bind_reference(reference: str, value: Any) -> None:
    """Resolve ``reference`` to ``value`` in this process."""
    _objects_by_reference[reference] = value


def is_bound(reference: object) -> bool:
    """Return whether the user has passed or registered the object of ``reference``."""
    return isinstance(reference, str) and _find_object(reference) is not None


def is_instance_reference(value: object) -> bool:
    """Return whether ``value`` is a reference with a ``#state`` suffix."""
    match = isinstance(value, str) and REFERENCE.fullmatch(value)
    return bool(match and match["state"])


def requires_object(reference: str) -> bool:
    """Return whether ``reference`` cannot be resolved by an import."""
    match = REFERENCE.fullmatch(reference)
    return bool(match and (match["code"] or match["state"]))


def resolve_reference(reference: str) -> Any:
    """Return the object of ``reference``; a new copy if it is an instance."""
    if (value := _find_object(reference)) is None:
        raise ConfigError(f"{reference} is not defined; {describe_requirements([reference])}")
    return _copy_object(value)


def resolve_options(options: Any) -> Any:
    """Replace each instance reference in nested constructor arguments with its object."""
    if isinstance(options, Mapping):
        return {key: resolve_options(value) for key, value in options.items()}
    if type(options) is list:
        return [resolve_options(value) for value in options]
    return resolve_reference(options) if is_instance_reference(options) else options


def bind_imported_definition(reference: str) -> None:
    """Bind ``reference`` to the loaded definition of that name, if their code is the same."""
    match = REFERENCE.fullmatch(reference)
    if match and match["code"] and not match["state"] and not is_bound(reference):
        definition = _find_imported(reference.partition("@")[0])
        if callable(definition) and not _has_changed(definition, match):
            bind_reference(reference, definition)


def warn_on_changed_code(reference: str) -> None:
    """Warn if the code that ``reference`` resolves to is not the code that was recorded."""
    match, value = REFERENCE.fullmatch(reference), _find_object(reference)
    if match and value is not None and _has_changed(value, match):
        logger.warning(
            f"the code of {match['name']}, or a global that it uses, differs from that in training "
            "(or the Python version does), so the predictions may differ"
        )


def describe_requirements(references: Collection[str]) -> str:
    """Return instructions for resolving ``references`` in another process."""
    objects, imports = [], []
    for match in filter(None, map(REFERENCE.fullmatch, sorted(references))):
        if requires_object(match[0]) or match["module"] == "__main__":
            name = match["name"]
            objects.append(f"<the same {name} object>" if match["state"] else name)
        else:
            imports.append(match[0])
    steps = [f"define and pass its objects: kgmsa.register({', '.join(objects)})"] * bool(objects)
    steps += [f"set allow_code=True (--allow-code) to import {', '.join(imports)}"] * bool(imports)
    return ", and ".join(steps)


def _find_object(reference: str) -> Any:
    if reference in _objects_by_reference:
        return _objects_by_reference[reference]
    if not (match := REFERENCE.fullmatch(reference)):
        return None
    candidates = [
        value if match["state"] else _get_definition(value)
        for value in reversed(_registered)
        if _get_name(_get_definition(value)) == match["name"].rpartition(".")[2]
        and (not match["state"] or compute_state_digest(value) == match["state"])
        # An importable reference is not redirected to an unrelated module's class.
        and (requires_object(reference) or _get_definition(value).__module__ == match["module"])
    ]
    return min(candidates, key=lambda value: _has_changed(value, match), default=None)


def _has_changed(value: Any, match: re.Match[str]) -> bool:
    return bool(match["code"]) and compute_code_digest(_get_definition(value)) != match["code"]


def _get_definition(value: Any) -> Any:
    return value if isinstance(value, type | FunctionType) else type(value)


def _get_name(definition: Any) -> str:
    return re.sub(r"\W", "", definition.__name__)  # a lambda's name is "<lambda>"


def _find_imported(path: str) -> Any:
    module_name, _, name = path.partition(":")
    value = sys.modules.get(module_name)
    for attribute in name.split("."):
        value = getattr(value, attribute, None)
    return value


def _copy_object(value: Any) -> Any:
    """Copy an instance, so that neither the user nor a run changes the data of another run."""
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # it has a lock, an open file, a module or a non-leaf tensor
        return copy.copy(value)
