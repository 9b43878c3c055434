"""Read precomputed features: NumPy arrays and OpenFace 2 CSV files."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np
import pandas as pd

from kgmsa.errors import DataError
from kgmsa.features.base import FeatureExtractor
from kgmsa.schema import MAX_FRAMES
from kgmsa.utils.tables import ReadOptions, parse_number, read_delimited
from kgmsa.utils.validation import find_length_error

_METADATA_COLUMNS = "frame", "face_id", "timestamp", "confidence", "success"
_WINDOW_SIZE = 3
_LANDMARK = re.compile(r"(.*)([xy])(_\d+)")


class PrecomputedFeatures(FeatureExtractor):
    """Reads a ``.npy`` array of shape ``[frames, columns]``, or ``[columns]`` for one frame."""

    def prepare(self, paths: Sequence[Path]) -> None:
        """Do nothing: there is no model to load."""

    def read(self, path: Path) -> np.ndarray:
        """Return the array as ``[frames, columns]``."""
        try:
            # This reads only the header, and never unpickles.
            frames = np.atleast_2d(np.lib.format.open_memmap(path, "r"))
        except (OSError, ValueError, EOFError, SyntaxError, TokenError) as error:
            raise DataError(f"cannot read {path} as a .npy array of numbers: {error}") from error
        if message := find_length_error(str(path), len(frames), MAX_FRAMES, "frames"):
            raise DataError(message)
        return np.array(frames)


class OpenFaceExtractor(FeatureExtractor):
    """Reads the OpenFace 2 features of the most frequent face, averaged over windows of 3 frames.

    Args:
        columns: The feature columns to read. Defaults to all those of the first readable file.
    """

    def __init__(self, columns: Sequence[str] = ()) -> None:
        self._columns = list(columns)

    def prepare(self, paths: Sequence[Path]) -> None:
        """Set the recipe, taking the default columns from the first readable file of ``paths``."""
        for path in paths:
            if not self._columns:
                with suppress(DataError):  # read() reports the error.
                    self._columns = [
                        name for name in _read_openface_table(path) if name not in _METADATA_COLUMNS
                    ]
        self.recipe = {"frames_averaged": _WINDOW_SIZE, "face_columns": self._columns}

    def read(self, path: Path) -> np.ndarray:
        """Return ``[windows, columns]``, omitting windows with no detected face."""
        table = _read_openface_table(path)
        columns = _resolve_columns(self._columns, {*table})
        if missing := [name for name in columns if name not in table]:
            raise DataError(
                f"{path} lacks {len(missing)} of the {len(self._columns)} OpenFace columns in "
                f"use, such as {missing[0]}; run OpenFace with the same flags for every clip"
            )
        frame_numbers = table["frame"]
        # Some OpenFace files have frame 0 in every row, with only the timestamp advancing.
        if "timestamp" in table and frame_numbers.nunique() == 1:
            frame_numbers = table["timestamp"].rank(method="dense", na_option="bottom")
        detections = table[table["success"] == 1]
        if "face_id" in detections and len(detections):
            detections = detections[detections["face_id"] == detections["face_id"].mode()[0]]
        window_indices = (frame_numbers[detections.index] - frame_numbers.min()) // _WINDOW_SIZE
        return detections[columns].groupby(window_indices).mean().to_numpy(np.float32)


def _resolve_columns(columns: list[str], available: set[str]) -> list[str]:
    """Map the recipe's ``columns`` to the ``available`` column names of a file.

    A recipe without 2D landmarks stores its 3D landmarks in lower case, such as ``x_0``. In a file
    that has both kinds, that column is ``X_0``.
    """
    recipe_names, resolved = set(columns), []
    for name in columns:
        if landmark := _LANDMARK.fullmatch(name):
            prefix, axis, suffix = landmark.groups()
            name_3d = f"{prefix}{axis.upper()}{suffix}"
            is_3d = f"{prefix}z{suffix}" in recipe_names and name_3d not in recipe_names
            name = name_3d if is_3d and name_3d in available else name
        resolved.append(name)
    return resolved


def _parse_numbers(rows: list[list[str]]) -> np.ndarray:
    """Convert cells as ``parse_number`` does; NumPy is faster, but rejects decimal commas."""
    try:
        numbers = np.array(rows, np.float64)
    except ValueError:
        return np.array([list(map(parse_number, cells)) for cells in rows])
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _read_openface_table(path: Path) -> pd.DataFrame:
    options = ReadOptions(max_rows=_WINDOW_SIZE * MAX_FRAMES)
    raw_table = read_delimited(path, _METADATA_COLUMNS, options)
    # OpenFace's 2D and 3D landmarks, such as x_0 and X_0, differ only in letter case. All other
    # names stay lower-case, as they are in stored recipes.
    name_counts = Counter(raw_table.header)
    raw_table.header = [
        original if name_counts[name] > 1 else name
        for name, original in zip(raw_table.header, raw_table.original_header, strict=True)
    ]
    names = [name for name in raw_table.header if name]
    if not {"frame", "success"} < {*names} or {*names} <= {*_METADATA_COLUMNS}:
        raise DataError(
            f"{path} is not an OpenFace 2 table, with the columns frame, success and features; "
            "save other features as .npy"
        )
    raw_table.check_columns_and_rows(names)
    numbers = _parse_numbers(list(raw_table.rows.values()))
    table = pd.DataFrame(
        numbers.reshape(-1, len(raw_table.header)), list(raw_table.rows), raw_table.header
    )[names]
    for line in table.index[table[["frame", "success"]].isna().any(axis=1)]:
        raise DataError(f"{path}, line {line}: frame and success must be numbers")
    return table
