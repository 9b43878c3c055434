"""Run independent branches of a model on concurrent CUDA streams, within a CUDA graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_streams_enabled = ContextVar("streams_enabled", default=False)


@cache
def get_stream(device: torch.device, name: str, priority: int = -1) -> torch.cuda.Stream:
    """Return the stream for ``name``. Streams are reused, since each has a cuBLAS workspace."""
    return torch.cuda.Stream(device, priority)


def run_branches(function: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    """Return ``function(name)`` for each name. No call may read a tensor that another computes.

    The calls run in order on the current stream, except within :func:`enable_streams`.
    """
    if not _streams_enabled.get():
        return {name: function(name) for name in names}
    names, parent = list(names), torch.cuda.current_stream()
    forked = [get_stream(parent.device, f"branch {index}") for index in range(1, len(names))]
    for stream in forked:
        stream.wait_stream(parent)
    results, token = {}, _streams_enabled.set(False)  # nested branches would share streams
    try:
        for name, stream in zip(names, [parent, *forked], strict=True):
            with torch.cuda.stream(stream):
                results[name] = function(name)
    finally:
        _streams_enabled.reset(token)
        for stream in forked:
            parent.wait_stream(stream)
    return results


@contextmanager
def enable_streams(device: torch.device) -> Iterator[None]:
    """Run each branch of :func:`run_branches` on a separate stream, if ``device`` is CUDA."""
    token = _streams_enabled.set(device.type == "cuda")
    try:
        with _RecordStreamMode():
            yield
    finally:
        _streams_enabled.reset(token)


class _RecordStreamMode(TorchFunctionMode):
    """Stops the allocator from reusing a tensor's memory while another stream may read it."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size):
            tensors = [
                value
                for argument in (*args, *kwargs.values())
                for value in (argument if isinstance(argument, list | tuple) else [argument])
                if isinstance(value, Tensor) and value.is_cuda
            ]
            stream = torch.cuda.current_stream(tensors[0].device) if tensors else None
            for tensor in tensors:
                tensor.data.record_stream(stream)  # type: ignore[arg-type]
        return result
