"""Digests of Python objects that are equal in different processes."""

import dis
import hashlib
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

_SCALAR_TYPES = type(None), bool, int, float, complex, str, bytes, PurePath
_JUMP_OPCODES = frozenset(dis.hasjrel + dis.hasjabs)
#: These depend on line breaks, or on whether the same cell or file has the import statements.
_IGNORED_OPNAMES = "PUSH_NULL", "EXTENDED_ARG", "NOP"


def compute_code_digest(definition: Any) -> str:
    """Hash a class or function: its bytecode, attributes, closures and constant globals."""
    return _ObjectHasher(definition.__module__).compute_digest(definition)


def compute_state_digest(instance: object) -> str:
    """Hash the data of an instance, without the code of its class."""
    hasher = _ObjectHasher("__main__", ignored=type(instance))
    return hasher.compute_digest(None if isinstance(instance, type | FunctionType) else instance)


class _ObjectHasher:
    """Hashes definitions of ``module_name`` and ``__main__`` by content, and others by name."""

    def __init__(self, module_name: str, ignored: object = None) -> None:
        self._module_names = {module_name, "__main__"}
        # Keeps each object alive, so that its id is not reused.
        self._digests: dict[int, tuple[object, str]] = {id(ignored): (ignored, "")}

    def compute_digest(self, value: object) -> str:
        return self._hash(value)[:8]

    def _hash(self, value: Any) -> str:
        if isinstance(value, _SCALAR_TYPES):
            return hashlib.sha256(
                value if isinstance(value, bytes) else ascii(value).encode()
            ).hexdigest()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "cycle"
            self._digests[id(value)] = value, self._hash(" ".join(self._hash_parts(value)))
        return self._digests[id(value)][1]

    def _hash_parts(self, value: Any) -> list[str]:
        if isinstance(value, set | frozenset):
            return sorted(map(self._hash, value))
        if type(value) is dict:
            return sorted(self._hash(item) for item in value.items())
        return [self._hash(part) for part in self._list_parts(value)]

    def _list_parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return [type(value).__name__, *value]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, CodeType):
            return _list_instructions(value)
        if isinstance(value, type | FunctionType):
            if not self._is_user_definition(value):
                return [value.__module__, value.__qualname__]
            if isinstance(value, type):
                return [value.__bases__, self._get_class_attributes(value)]
            return self._list_function_parts(value)
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if hasattr(type(value), "detach"):  # a tensor's pickle contains its memory address
            return [str(value.dtype), value.detach().cpu().to_dense().tolist()]
        try:
            parts = value.__reduce_ex__(4)
        except Exception:  # a lock, an open file or a user's __reduce__
            return [type(value)]
        return [list(part) if isinstance(part, Iterator) else part for part in parts]

    def _is_user_definition(self, definition: Any) -> bool:
        return definition.__module__ in self._module_names or "<" in definition.__qualname__

    def _get_class_attributes(self, cls: type) -> dict[str, Any]:
        # PyG adds generated methods to a class when it is first instantiated.
        return {
            name: value
            for name, value in vars(cls).items()
            if (
                self._is_user_definition(value)
                if isinstance(value, FunctionType)
                else not name.startswith(("__", "_abc_"))
            )
        }

    def _list_function_parts(self, function: FunctionType) -> list[Any]:
        # Mutable globals, such as a list of logged values, are not part of a definition.
        global_values = {
            name: value
            for name in _iterate_global_names(function.__code__)
            if isinstance(
                value := function.__globals__.get(name), (*_SCALAR_TYPES, tuple, type, FunctionType)
            )
        }
        closure = [_read_cell(cell) for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, defaults, closure, global_values]


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return None


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _iterate_global_names(instruction.argval)


def _list_instructions(code: CodeType) -> list[Any]:
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in _IGNORED_OPNAMES
    ]
    offsets = [instruction.offset for instruction in instructions]
    parts: list[Any] = [code.co_varnames, code.co_consts]
    for instruction in instructions:
        is_jump = instruction.opcode in _JUMP_OPCODES
        argument = bisect_left(offsets, instruction.argval) if is_jump else instruction.argval
        parts += [instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument]
    return parts
