"""Exceptions that a user can fix. The CLI prints them without a traceback."""

import os
import sysconfig
import traceback
from pathlib import Path


class KgmsaError(Exception):
    """Base class of every error caused by input, settings or the environment."""


class ConfigError(KgmsaError):
    """A setting is unknown, out of range or in conflict with another."""


class DataError(KgmsaError):
    """A corpus, lexicon, store or sample is missing, malformed or incompatible with the model."""


class BadRowsError(DataError):
    """A table has invalid rows. The message lists them, one per line."""


class RunError(KgmsaError):
    """A run directory cannot be created, read or resumed."""


def get_error_location(error: Exception) -> str:
    """Return ``file:line`` of the innermost user frame, or else of the innermost frame."""
    if isinstance(error, SyntaxError) and error.filename:  # the file has no frame of its own
        return f"{Path(error.filename).name}:{error.lineno}"
    frames = traceback.extract_tb(error.__traceback__)
    library_directories = Path(__file__).parent, *map(sysconfig.get_path, ("stdlib", "purelib"))
    library_prefixes = "<", *(f"{directory}{os.sep}" for directory in library_directories)
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)]
    frame = (user_frames or frames)[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"
