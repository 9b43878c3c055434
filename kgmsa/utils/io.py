"""File hashes, atomic writes and validated JSON."""

import errno
import hashlib
import json
import math
import os
import re
import shutil
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import pydantic
from numpy.lib import format as npy

from kgmsa.errors import DataError, KgmsaError

T = TypeVar("T")

TEMPORARY_NAME_FORMAT = ".kgmsa-{}.partial"
_OUT_OF_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_get_type_adapter: Any = cache(pydantic.TypeAdapter)


def hash_file(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(*values: Any) -> str:
    """Return a 16-digit hash of JSON-serializable ``values``."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def is_missing_or_empty(path: Path) -> bool:
    """Return whether ``path`` is missing, or a directory with only stale temporary files."""
    return not path.exists() or (
        path.is_dir()
        and all(entry.match(TEMPORARY_NAME_FORMAT.format("*")) for entry in path.iterdir())
    )


def get_out_of_space_errno(error: BaseException | None) -> int | None:
    """Return the errno if a full disk, quota or file size limit caused ``error``, or ``None``."""
    visited = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        # safetensors and shutil.copytree report the errno only in their message.
        match = re.search(r"(?:\(os error|\[Errno) (\d+)[)\]]", str(error))
        code = int(match[1]) if match else getattr(error, "errno", None)
        if code in _OUT_OF_SPACE_ERRNOS:
            return code
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def write_atomically(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, verify it, and move it to ``path``.

    An existing file is replaced; so is a symbolic link, rather than its target. If ``path`` is an
    empty directory, the entries are moved into it, since it may be a mount point or the working
    directory. ``overwrite`` does that for any directory, and replaces entries of the same name.

    A full disk raises ``OSError`` with ``path`` as its file name, and leaves ``path`` unchanged.
    """
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    is_in_place = path.is_dir() and (overwrite or is_missing_or_empty(path))
    temporary_path = create_temporary_path(path if is_in_place else path.parent)
    try:
        yield temporary_path
        _verify_arrays(temporary_path, path)
        if is_in_place and temporary_path.is_dir():
            _move_entries(temporary_path, path, overwrite)
        else:
            temporary_path.replace(path)
    except Exception as error:
        code = get_out_of_space_errno(error)
        if code or isinstance(error, KgmsaError):
            # Close the memory maps that the traceback holds: Windows cannot delete a mapped file.
            traceback.clear_frames(error.__traceback__)
        if code:
            reason = getattr(error, "strerror", None) or os.strerror(code)
            raise OSError(code, reason, str(path)) from error
        raise
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path, ignore_errors=True)
        elif temporary_path.is_file():
            temporary_path.unlink()


def create_temporary_path(directory: Path) -> Path:
    """Return a unique hidden path in ``directory``, without creating it."""
    return directory / TEMPORARY_NAME_FORMAT.format(uuid.uuid4().hex[:12])


def _move_entries(source: Path, destination: Path, overwrite: bool) -> None:
    # Directories first: a manifest must not appear before the files that it describes.
    for entry in sorted(source.iterdir(), key=Path.is_file):
        target = destination / entry.name
        if overwrite and target.is_dir():
            target.rename(create_temporary_path(source))  # deleted along with source
        entry.replace(target)


def _verify_arrays(temporary_path: Path, path: Path) -> None:
    """``np.save`` ignores an error in its last buffered write, so compare sizes with headers."""
    if has_truncated_array(temporary_path) or (
        path.suffix == ".npy" and is_truncated_array(temporary_path)
    ):
        raise OSError(errno.ENOSPC, "Short write: the disk is full or a file size limit is reached")


def is_truncated_array(path: Path) -> bool:
    """Return whether a ``.npy`` file is shorter than its header declares."""
    with path.open("rb") as file:
        try:
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        except ValueError:
            return True
        return path.stat().st_size < file.tell() + math.prod(shape) * dtype.itemsize


def has_truncated_array(directory: Path) -> bool:
    """Return whether any ``.npy`` file under ``directory`` is truncated."""
    paths = directory.rglob("*.npy") if directory.is_dir() else ()
    # Temporary directories inside it belong to an unfinished write.
    return any(
        is_truncated_array(path)
        for path in paths
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def save_array(path: Path, array: np.ndarray) -> None:
    """Write a ``.npy`` file. Unlike ``np.save``, raise the system's error on any short write."""
    with path.open("wb") as file:
        # With a real file object, NumPy would bypass its error checks.
        npy.write_array(SimpleNamespace(write=file.write), array, allow_pickle=False)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write JSON atomically."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path, error_class: type[KgmsaError] = DataError) -> Any:
    """Read a JSON file, or raise ``error_class``."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise error_class(f"{path} is missing or corrupt ({error})") from error


def validate_json(
    schema: type[T], contents: Any, path: Path, error_class: type[KgmsaError] = DataError
) -> T:
    """Convert the parsed ``contents`` of ``path`` to ``schema``, or raise ``error_class``."""
    try:
        return _get_type_adapter(schema).validate_python(contents)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"])) or "top level"
        raise error_class(f"{path} is corrupt ({key}: {details['msg']})") from error
