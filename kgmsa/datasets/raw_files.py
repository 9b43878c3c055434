"""Helpers to read a corpus's text files, index its directories and report malformed rows."""

import io
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from kgmsa.errors import DataError
from kgmsa.utils.decoding import read_text

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
_CHINESE_CHARACTER = re.compile("[\u4e00-\u9fff]")
_MAX_REPR_LENGTH = 60
_MAX_LISTED_NAMES = 5


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the 1-based line number and stripped text of each non-blank line."""
    # Not splitlines(), which also breaks at Unicode separators inside a tweet.
    for line_number, line in enumerate(io.StringIO(read_text(path), newline=None), start=1):
        if stripped := line.strip():
            yield line_number, stripped


def build_format_error(path: Path, location: str, expected: str, actual: object) -> DataError:
    """Build the error for the malformed value ``actual`` at ``location`` in ``path``."""
    actual_repr = repr(actual)
    if len(actual_repr) > _MAX_REPR_LENGTH:
        half_length = _MAX_REPR_LENGTH // 2
        actual_repr = f"{actual_repr[:half_length]} ... {actual_repr[-half_length:]}"
    return DataError(f"{path}, {location}: expected {expected}, found {actual_repr}")


def index_files_by_stem(directories: Iterable[Path], suffixes: Collection[str]) -> dict[str, Path]:
    """Map lowercase stems to the files in ``directories`` and their direct subdirectories.

    For equal stems, the earlier directory takes precedence, then the shallower file.
    """
    paths_by_stem: dict[str, Path] = {}
    for directory in directories:
        for pattern in ("*.*", "*/*.*"):
            for path in sorted(directory.glob(pattern), key=str):
                if path.suffix.lower() in suffixes:
                    paths_by_stem.setdefault(path.stem.lower(), path)
    return paths_by_stem


def has_chinese(text: str) -> bool:
    """Return whether ``text`` contains a Chinese character."""
    return _CHINESE_CHARACTER.search(text) is not None


def format_list(names: list[str]) -> str:
    """Join ``names`` for a message, truncated to ``_MAX_LISTED_NAMES`` items."""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    )
