"""The state that a forward pass may read or change, apart from its inputs and gradients."""

import copy
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUT_FUNCTIONS = {
    getattr(functional, name)
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
}


def get_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's registered buffers and plain tensor attributes, by name."""
    attributes = {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }
    return dict(model.named_buffers()) | attributes


def copy_model_with_shared_tensors(model: nn.Module) -> nn.Module:
    """Return a copy that shares the tensors of ``model``, but none of its other attributes."""
    tensors = *model.parameters(), *get_buffers(model).values()
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def diff_host_state(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> list[str]:
    """Return the names whose values differ between two results of :func:`get_host_state`."""
    return [
        name
        for name, values in after.items()
        if name not in before
        or len(values) != len(before[name])
        or not all(map(_is_same, values, before[name]))
    ]


def get_host_state(model: nn.Module, device: torch.device) -> dict[str, list[Any]]:
    """Return the host's RNG states and each module attribute's value or elements, by name."""
    state: dict[str, list[Any]] = {
        "Python's random state": [pickle.dumps(random.getstate())],
        "NumPy's random state": [pickle.dumps(np.random.get_state())],
    }
    if device.type != "cpu":
        state["PyTorch's CPU random state"] = [_snapshot_value(torch.default_generator)]
    for name, parameter in model.named_parameters():
        state[f"the storage of {name}"] = [parameter.data_ptr()]
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            if name != "_buffers":
                elements = value.values() if isinstance(value, dict) else value
                is_container = isinstance(value, dict | list | set | deque)
                state[f"{prefix}.{name}"] = list(
                    map(_snapshot_value, elements if is_container else [value])
                )
    return state


def _snapshot_value(value: Any) -> Any:
    """Return a random generator's state, which changes in place, and any other value itself."""
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    is_rng = isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
    return pickle.dumps(value) if is_rng else value


def _is_same(first: Any, second: Any) -> bool:
    is_scalar = isinstance(first, int | float | str | bytes) and type(first) is type(second)
    return first is second or (is_scalar and first == second)


@contextmanager
def disable_dropout(model: nn.Module) -> Iterator[None]:
    """Disable dropout, and leave other layers, such as batch normalization, in training mode."""
    layers = [x for x in model.modules() if isinstance(x, nn.Dropout) and x.training]
    try:
        for layer in layers:
            layer.eval()
        with _NoDropoutMode():
            yield
    finally:
        for layer in layers:
            layer.train()


class _NoDropoutMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        return args[0] if func in _DROPOUT_FUNCTIONS else func(*args, **kwargs or {})
