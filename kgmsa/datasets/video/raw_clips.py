"""The media files of a ``Raw`` directory, in MMSA's or CMU's layout, joined to the label table."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kgmsa.datasets.raw_files import format_list
from kgmsa.datasets.video.conventions import (
    InvalidCorpusFileError,
    format_clip_id,
    normalize_clip_id,
)
from kgmsa.datasets.video.label_table import read_label_table
from kgmsa.schema import Record

_VIDEO_SUFFIX, _AUDIO_SUFFIX = ".mp4", ".wav"
#: Deep enough for ``Raw/Audio/WAV_16000/Segmented/<video_id>_<clip_id>.wav``.
_MAX_DEPTH = 3


def has_clips(directory: Path) -> bool:
    """Return whether ``directory`` contains a video or audio file that is named like a clip."""
    return any(_find_clips(directory))


def read_raw_clips(
    directory: Path, table: Path, notes: list[str]
) -> tuple[list[Path], list[Record]]:
    """Return the input files, and the records of ``table`` with their files in ``directory``."""
    videos: dict[str, Path] = {}
    audio_paths: dict[str, Path] = {}
    for key, path in _find_clips(directory):
        (videos if path.suffix.lower() == _VIDEO_SUFFIX else audio_paths).setdefault(key, path)
    records = [_attach_files(record, videos, audio_paths) for record in read_label_table(table)]
    files = [path for record in records for path in record.files.values()]
    if not files:
        raise InvalidCorpusFileError(
            f"{directory} has no <video_id>/<clip_id>.mp4, <video_id>_<clip_id>.mp4 or "
            f"<video_id>_<clip_id>.wav that {table} lists"
        )
    missing_ids = [record.id for record in records if record.video is None]
    notes.append(
        f"features come from the media files of {sum(bool(r.files) for r in records):,} of "
        f"{len(records):,} clips; they are not the published features, so published scores are "
        "not comparable"
    )
    if len(missing_ids) == len(records):
        notes.append(f"{directory} has no videos: the corpus has no vision")
    elif missing_ids:
        notes.append(
            f"clips without a video file, stored without vision: {format_list(missing_ids)}"
        )
    if audio_file_count := sum(record.sound is not None for record in records):
        notes.append(f"audio comes from .wav files for {audio_file_count:,} clips")
    return [table, *files], records


def _find_clips(directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield each media file with every normalized clip id that it can have, shallowest first."""
    directories = [directory]
    for depth in range(_MAX_DEPTH + 1):
        paths = (path for parent in directories for path in sorted(parent.glob("[!.]*")))
        subdirectories = []
        for path in paths:
            if path.suffix.lower() not in (_VIDEO_SUFFIX, _AUDIO_SUFFIX):
                subdirectories += [path] if path.is_dir() else []
                continue
            # CMU names a clip <video_id>_<clip_id>, and MMSA <video_id>/<clip_id>.
            video_id, _, clip_number = path.stem.rpartition("_")
            if video_id and clip_number.isdigit():
                yield normalize_clip_id(format_clip_id(video_id, clip_number)), path
            if depth:
                yield normalize_clip_id(format_clip_id(path.parent.name, path.stem)), path
        directories = subdirectories


def _attach_files(record: Record, videos: dict[str, Path], audio_paths: dict[str, Path]) -> Record:
    """Set ``record.video``, and ``record.sound`` unless the video has an audio stream."""
    key = normalize_clip_id(record.id)
    video, sound = videos.get(key), audio_paths.get(key)
    if video and sound:
        from kgmsa.features.clips import has_audio_stream  # Imports torch.

        # CMU's 16 kHz files lack the band above 8 kHz. Their MFCCs differ from those that
        # ``predict`` computes from a video.
        if has_audio_stream(video):
            sound = None
    return replace(record, video=video, sound=sound)
