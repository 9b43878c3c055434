"""The ``AnyPath`` type alias and an ``os.PathLike`` mixin."""

import os
from pathlib import Path
from typing import TypeAlias

#: A path, or an object that represents a directory: a store, a result or a predictor.
AnyPath: TypeAlias = str | os.PathLike[str]


class PathLikeMixin:
    """Makes an object with a ``path`` attribute an ``os.PathLike``."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)
