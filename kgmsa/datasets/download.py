"""Download and verify corpus files of a pinned revision, unless they exist locally."""

import hashlib
import io
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from kgmsa.errors import DataError
from kgmsa.utils.decoding import read_bytes
from kgmsa.utils.io import write_atomically
from kgmsa.utils.logging import logger

#: The socket timeout in seconds.
TIMEOUT_SECONDS = 30.0


class FileChecksum(NamedTuple):
    """The size in bytes and the SHA-256 digest of a published file."""

    size: int
    sha256: str

    @classmethod
    def from_bytes(cls, content: bytes) -> "FileChecksum":
        """Compute the checksum of ``content``."""
        return cls(len(content), hashlib.sha256(content).hexdigest())


@dataclass(frozen=True)
class DownloadSource:
    """A published set of files.

    Args:
        url: The base URL of the files, at a fixed revision.
        checksums: Each file's checksum, by its path relative to ``url``.
    """

    url: str
    checksums: Mapping[str, FileChecksum]

    def find_or_download(
        self, name: str, directories: Iterable[Path], mirror: str | None, notes: list[str]
    ) -> Path:
        """Return the path of ``name`` in ``directories``; download it to the first if missing.

        An existing file is never replaced, because users subset and correct corpora.
        """
        candidate_paths = [
            directory / relative_path
            for directory in directories
            for relative_path in (name, Path(name).name)
        ]
        for path in candidate_paths:
            if path.exists() or path.is_symlink():
                notes.extend(self._check_local_file(name, path))
                return path
        self._download_file(name, candidate_paths[0], mirror or self.url)
        return candidate_paths[0]

    def _check_local_file(self, name: str, path: Path) -> list[str]:
        content = read_bytes(path)
        if _is_html(content):
            raise DataError(f"{path} is an HTML page; replace it with {self.url}/{name}")
        if FileChecksum.from_bytes(content) == self.checksums[name]:
            return []
        return [f"{path} does not match the published checksum; reading it anyway"]

    def _download_file(self, name: str, target: Path, base_url: str) -> None:
        url = f"{base_url.rstrip('/')}/{name}"
        logger.info(f"fetching {url}")
        try:
            with TemporaryDirectory() as directory:
                downloaded_path = _retrieve_file(url, self.checksums[name], directory)
                # Copied, because pooch creates files that only their owner can read.
                with write_atomically(target) as temporary_path:
                    shutil.copyfile(downloaded_path, temporary_path)
        except (OSError, ValueError) as error:
            message = " ".join(str(error).split())
            raise DataError(
                f"{target} is missing and downloading it from {base_url} failed ({message}); "
                f"save {self.url}/{name} to that path"
            ) from error


class _SizeLimitedFile(io.FileIO):
    """Raises ``ValueError`` beyond ``max_size`` bytes, because pooch has no size limit."""

    def __init__(self, path: str, max_size: int) -> None:
        super().__init__(path, "w")
        self._max_size = max_size

    def write(self, chunk: Any) -> int:
        if self.tell() + len(chunk) > self._max_size:
            raise ValueError(f"the server sent more than the file's {self._max_size:,} bytes")
        return super().write(chunk)


def _retrieve_file(url: str, checksum: FileChecksum, directory: str) -> str:
    """Download ``url`` into ``directory``, verify its SHA-256 digest and return its path."""
    import pooch

    def download(url: str, path: str, _: object) -> None:
        with _SizeLimitedFile(path, checksum.size) as file:
            pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)(url, file, None)

    # pooch would log the temporary path through its own handler.
    pooch_logger = pooch.get_logger()
    was_disabled, pooch_logger.disabled = pooch_logger.disabled, True
    try:
        return pooch.retrieve(url, checksum.sha256, Path(url).name, directory, downloader=download)
    finally:
        pooch_logger.disabled = was_disabled


def _is_html(content: bytes) -> bool:
    return content[:512].lstrip().lower().startswith((b"<!doctype html", b"<html"))
