"""Helpers for the layers' ``reset_parameters`` and ``__repr__``."""

from torch import nn
from torch_geometric.nn.inits import reset


def reset_children(module: nn.Module) -> None:
    """Reset the parameters of every submodule of ``module``, including those in containers."""
    for child in module.children():
        reset(child)


def format_repr(module: nn.Module, *args: object, **kwargs: object) -> str:
    """Format ``module`` as a one-line constructor call, as PyG's layers do."""
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{type(module).__name__}({', '.join(arguments)})"
