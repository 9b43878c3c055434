"""Detect file types, and select a corpus's files in a directory."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from kgmsa.datasets.video.conventions import InvalidCorpusFileError
from kgmsa.errors import DataError
from kgmsa.schema import SPLIT_NAMES

FileType = Literal["pickle", "csd", "table"]

_SUFFIXES: dict[str, FileType] = {".pkl": "pickle", ".pickle": "pickle", ".csd": "csd"}
_SIGNATURES: dict[bytes, FileType] = {rb"\x80[\x02-\x05]": "pickle", rb"\x89HDF": "csd"}
#: The leading bytes of failed or incomplete downloads, and the error message for each.
_INVALID_SIGNATURES = {
    rb"\Z": "is empty",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!|html|head|\?xml)": "is a web page, not the data",
    rb"version https://git-lfs": "is a Git LFS pointer, not the data",
    rb"PK\x03\x04|\x1f\x8b|Rar!|7z\xbc": "is an archive or a workbook; extract it or save as CSV",
}
_TABLE_NAMES = ("label.csv", "meta.csv")
#: Patterns of pickle file stems, in order of preference.
_PICKLE_PATTERNS = (
    "unaligned.*",
    "aligned.*",
    "|".join(SPLIT_NAMES),
    ".*unaligned.*",
    ".*aligned.*",
    ".*",
)
#: Deep enough for ``download/MOSI/Processed/aligned_50.pkl``.
_SEARCH_PATTERNS = ("*", "*/*", "*/*/*")


def detect_file_type(path: Path) -> FileType:
    """Detect the file type from the magic bytes, or else from the suffix."""
    try:
        with path.open("rb") as file:
            header = file.read(256)
    except FileNotFoundError:
        raise InvalidCorpusFileError(f"{path} does not exist") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    for pattern, message in _INVALID_SIGNATURES.items():
        if re.match(pattern, header):
            raise InvalidCorpusFileError(f"{path} {message}")
    file_types = (
        file_type for pattern, file_type in _SIGNATURES.items() if re.match(pattern, header)
    )
    return next(file_types, _SUFFIXES.get(path.suffix.lower(), "table"))


def find_corpus_directory(directory: Path, corpus: str) -> Path:
    """Return the subdirectory named ``corpus``, or else ``directory`` itself."""
    subdirectories = (
        path for path in directory.iterdir() if path.name.lower() == corpus and path.is_dir()
    )
    return min(subdirectories, default=directory)


def find_candidate_files(directory: Path, corpus: str | None) -> dict[FileType, list[Path]]:
    """List the files under ``directory`` by type, except those named after another corpus."""
    paths_by_type: dict[FileType, list[Path]] = {"pickle": [], "csd": [], "table": []}
    for path in sorted(path for pattern in _SEARCH_PATTERNS for path in directory.glob(pattern)):
        name = path.name.lower()
        file_type = "table" if name in _TABLE_NAMES else _SUFFIXES.get(path.suffix.lower())
        if file_type and _matches_corpus(path, directory, corpus) and not path.is_dir():
            paths_by_type[file_type].append(path)
    return paths_by_type


def find_nearest_tables(directory: Path, max_levels: int) -> list[Path]:
    """List the label tables in ``directory``, or in the nearest of ``max_levels`` ancestors."""
    directory = _get_absolute_path(directory)
    for ancestor in (directory, *directory.parents[:max_levels]):
        paths = ancestor.glob("*.[Cc][Ss][Vv]")
        if tables := sorted(path for path in paths if path.name.lower() in _TABLE_NAMES):
            return tables
    return []


def find_tables_for_clips(directory: Path) -> list[Path]:
    """List the label tables beside ``directory``, or beside its nearest ancestor named ``Raw``."""
    names = [name.lower() for name in reversed(_get_absolute_path(directory).parts)]
    return find_nearest_tables(directory, 1 + (names.index("raw") if "raw" in names else 0))


def _get_absolute_path(path: Path) -> Path:
    # Not resolve(): the clips may be a symlink to another disk.
    return Path(os.path.abspath(path))  # noqa: PTH100


def _matches_corpus(path: Path, directory: Path, corpus: str | None) -> bool:
    """Return whether ``path``, relative to ``directory``, is not hidden and can be of ``corpus``.

    A relative path that contains no corpus name matches every corpus.
    """
    relative_path = path.relative_to(directory)
    if any(part.startswith(".") for part in relative_path.parts):
        return False
    # The names of CH-SIMS v2's files may omit the version, as MMSA's sims_unaligned.pkl does.
    if corpus == "simsv2" and _find_corpus_names(path.name) == {"sims"}:
        is_mmsa_name = re.fullmatch("sims_(un)?aligned", path.stem.lower())
        if is_mmsa_name or corpus in _find_corpus_names(_get_absolute_path(directory).as_posix()):
            relative_path = relative_path.parent
    names = _find_corpus_names(relative_path.as_posix())
    return not (corpus and names) or (
        corpus in names and not (corpus == "sims" and "simsv2" in names)
    )


def _find_corpus_names(text: str) -> set[str]:
    matches = re.findall(r"(mosei|mosi)|(sims)[-_ ]?(v2)?", text.lower())
    return {"".join(groups) for groups in matches}


def select_pickles(paths: Sequence[Path]) -> list[Path]:
    """Select one pickle, or the pickles of one directory that are named after splits."""
    for pattern in _PICKLE_PATTERNS:
        if selected := [path for path in paths if re.fullmatch(pattern, path.stem.lower())]:
            break
    splits = {SPLIT_NAMES.get(path.stem.lower()) for path in selected} - {None}
    if len(splits) == len(selected) and len({path.parent for path in selected}) == 1:
        return selected
    return [get_single_path(selected)]


def get_single_path(paths: Sequence[Path]) -> Path:
    """Return the only element of ``paths``; raise ``DataError`` if there are several."""
    if len(paths) > 1:
        raise DataError(f"multiple files match; choose one: {', '.join(map(str, paths))}")
    return paths[0]
