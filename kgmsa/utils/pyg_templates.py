"""The modules that PyG generates for a ``MessagePassing`` class at its first instantiation."""

import sys
from types import ModuleType

_GENERATED_METHODS = "propagate", "edge_updater"


def discard_stale_modules(layer_class: type) -> None:
    """Prevent PyG from reusing the methods that it generated for another class of this name."""
    for method in _GENERATED_METHODS:
        if method not in vars(layer_class):
            sys.modules.pop(_get_module_name(layer_class, method), None)


def list_generated_modules(layer_class: type) -> list[ModuleType]:
    """Return the generated modules of ``layer_class``, which no other process can import."""
    names = (_get_module_name(layer_class, method) for method in _GENERATED_METHODS)
    return [sys.modules[name] for name in names if name in sys.modules]


def _get_module_name(layer_class: type, method: str) -> str:
    return f"{layer_class.__module__}_{layer_class.__name__}_{method}"
