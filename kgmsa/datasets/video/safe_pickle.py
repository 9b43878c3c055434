"""Load a pickle of NumPy arrays and plain containers without executing any of its globals.

Each allowed global becomes a deferred call, and the arrays are built once the whole file has
been read. They are read-only views of the pickle's bytes, so loading takes about the file's
size in memory, for any protocol and byte order. NumPy's unpickling hooks never receive the file's
values: they would accept raw pointers as an object array.
"""

import pickle
import pickletools
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kgmsa.datasets.video.conventions import InvalidCorpusFileError
from kgmsa.errors import DataError

_HEADER_BYTES = 4096


def load_pickle(path: Path) -> Any:
    """Load ``path``; raise ``DataError`` if it is corrupt or references a disallowed global."""
    try:
        with path.open("rb") as file:
            # Python 2 wrote an array's bytes as a string, which only Latin-1 keeps intact.
            deferred_content = _Unpickler(file, encoding="latin1").load()
        return _evaluate(deferred_content)
    except _DisallowedGlobalError as error:
        raise InvalidCorpusFileError(
            f"pickle {path} references the disallowed global {error}; only NumPy arrays and "
            "built-in containers are allowed"
        ) from error
    except MemoryError as error:
        raise DataError(f"{path} does not fit in the available memory, or is corrupt") from error
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        message = " ".join(str(error).split())
        raise InvalidCorpusFileError(
            f"{path} is truncated, corrupt or not a pickle ({message})"
        ) from error


def has_list_splits(path: Path) -> bool:
    """Return whether the pickle is a list or tuple, or a dict whose first value is one.

    Only the opcodes in the first ``_HEADER_BYTES`` are parsed; nothing is unpickled.
    """
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    dict_count = 0
    with suppress(ValueError):  # The header ends within an opcode, or the file is corrupt.
        for opcode, _, _ in pickletools.genops(header):
            dict_count += opcode.name.endswith("DICT")
            if dict_count > 1 or opcode.name.endswith("LIST") or "TUPLE" in opcode.name:
                return dict_count <= 1
    return False


class _DisallowedGlobalError(Exception):
    """The pickle references a global that is not in ``_ALLOWED_GLOBALS``."""


class _DeferredCall:
    """A deferred call. State that the pickle sets on its result becomes the last argument."""

    def __init__(self, build: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.build = build
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.arguments += (state,)

    @cached_property
    def result(self) -> Any:
        # Release the arguments, so that protocol 2's string copy of each array is freed early.
        arguments, self.arguments = self.arguments, ()
        return self.build(*map(_evaluate, arguments))


def _evaluate(value: Any) -> Any:
    if isinstance(value, _DeferredCall):
        return value.result
    if isinstance(value, dict):
        return {_evaluate(key): _evaluate(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_evaluate, value))
    return value


def _build_bytes(data: Any = b"", _codec: str = "latin1") -> Any:
    return data.encode("latin1") if isinstance(data, str) else data


def _build_dtype(code: str, _align: bool, _copy: bool, state: tuple[Any, ...]) -> np.dtype:
    return np.dtype("O" if code.startswith("O") else code).newbyteorder(state[1])


def _build_view(data: Any, dtype: np.dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(_build_bytes(data), dtype)
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)


def _build_array(_type: Any, _shape: Any, _code: Any, state: tuple[Any, ...]) -> np.ndarray:
    shape, dtype, is_fortran, data = state[-4:]
    if dtype.hasobject:
        return np.fromiter(data, object).reshape(shape)
    return _build_view(data, dtype, shape, "F" if is_fortran else "C")


def _build_scalar(dtype: np.dtype, data: Any) -> Any:
    return _build_view(data, dtype, (), "C").item() if data else dtype.type().item()


_ALLOWED_GLOBALS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _build_dtype,
    "numpy.ndarray": lambda: None,  # Only passed as an argument of _reconstruct.
    "numpy.core.multiarray._reconstruct": _build_array,
    "numpy.core.multiarray.scalar": _build_scalar,
    "numpy.core.numeric._frombuffer": _build_view,
    "_codecs.encode": _build_bytes,  # Protocol 2's constructor of non-empty bytes.
    "__builtin__.bytes": _build_bytes,  # Protocol 2's constructor of empty bytes.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., _DeferredCall]:
        qualified_name = f"{module}.{name}"
        # NumPy 2 renamed numpy.core to numpy._core.
        build = _ALLOWED_GLOBALS.get(qualified_name.replace("numpy._core.", "numpy.core."))
        if build is None:
            raise _DisallowedGlobalError(repr(qualified_name))
        return lambda *arguments: _DeferredCall(build, arguments)
