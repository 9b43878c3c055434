"""Clip ids, label names and the error type shared by all layouts."""

import math

from kgmsa.errors import DataError
from kgmsa.schema import AUDIO, TEXT, VISION

#: Joins a video id and a clip id.
ID_SEPARATOR = "$_$"
#: The suffix of each modality's unimodal label name.
LABEL_SUFFIXES = {TEXT: "_T", AUDIO: "_A", VISION: "_V"}


class InvalidCorpusFileError(DataError):
    """An unusable input file. The reader appends the corpus's download URL to the message."""


def format_clip_id(video_id: str, clip_number: str | int) -> str:
    """Return a clip's id in MMSA's form."""
    return f"{video_id}{ID_SEPARATOR}{clip_number}"


def normalize_clip_id(sample_id: str) -> str:
    """Strip leading zeros from the clip number, as a spreadsheet does to CH-SIMS's ``0001``."""
    video_id, _, clip_number = sample_id.rpartition(ID_SEPARATOR)
    return format_clip_id(video_id, clip_number.lstrip("0"))


def nan_to_none(label: float) -> float | None:
    """Return a label as a float, or ``None`` for NaN, which marks an unlabelled clip."""
    return None if math.isnan(label) else float(label)
