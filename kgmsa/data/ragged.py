"""Ragged arrays: a variable number of rows per sample, in memory or memory-mapped."""

import io
import mmap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.lib import format as npy

from kgmsa.errors import DataError
from kgmsa.utils.io import is_truncated_array, save_array

_OFFSETS = "offsets"
# The pages of a smaller column stay mapped, which saves their page faults in each batch.
_MAX_RESIDENT_BYTES = 2**21


def load_array(path: Path) -> np.ndarray:
    """Memory-map a ``.npy`` file."""
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        if isinstance(error, OSError) or not is_truncated_array(path):
            raise DataError(f"{path} is missing or corrupt ({error})") from error
        raise DataError(
            f"{path} is corrupt: it is truncated at {path.stat().st_size:,} bytes. If it belongs "
            "to a store, run the same 'kgmsa preprocess' command again to rebuild it"
        ) from error


def to_array_reference(array: np.ndarray) -> np.ndarray | Path:
    """Return the file that ``array`` maps in full, for pickling; otherwise ``array``."""
    mapped = array.base if isinstance(array.base, np.memmap) else array
    if (
        isinstance(mapped, np.memmap)
        and isinstance(mapped.base, mmap.mmap)
        and mapped.mode == "r"
        and str(mapped.filename).endswith(".npy")
        and mapped.__array_interface__ == array.__array_interface__
    ):
        return Path(str(mapped.filename))
    return array


def from_array_reference(reference: np.ndarray | Path) -> np.ndarray:
    """Invert :func:`to_array_reference`."""
    return load_array(reference) if isinstance(reference, Path) else reference


@dataclass(frozen=True)
class Ragged:
    """Columns of equal length, in which sample ``i`` has rows ``offsets[i]:offsets[i + 1]``."""

    offsets: np.ndarray
    columns: Mapping[str, np.ndarray]

    @classmethod
    def from_sizes(cls, sizes: Iterable[int], **columns: np.ndarray) -> Self:
        """Partition the rows of ``columns`` into consecutive samples of the lengths ``sizes``."""
        return cls(np.cumsum([0, *sizes], dtype=np.int64), columns)

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> Self:
        """Encode one string per sample as a UTF-8 column."""
        encoded = [string.encode(errors="replace") for string in strings]
        return cls.from_sizes(map(len, encoded), utf8=np.frombuffer(b"".join(encoded), np.uint8))

    @classmethod
    def load(cls, directory: Path, columns: Iterable[str]) -> Self:
        """Memory-map the files that :meth:`save` or a :class:`FrameWriter` wrote."""
        offsets = np.asarray(load_array(directory / f"{_OFFSETS}.npy"))
        return cls(offsets, {name: load_array(directory / f"{name}.npy") for name in columns})

    def save(self, directory: Path) -> None:
        """Create ``directory``, and write the offsets and each column as a ``.npy`` file."""
        directory.mkdir(parents=True)
        for name, array in {_OFFSETS: self.offsets, **self.columns}.items():
            save_array(directory / f"{name}.npy", array)

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        """Pickle memory-mapped arrays by path, so that ``DataLoader`` workers share their pages."""
        columns = {name: to_array_reference(column) for name, column in self.columns.items()}
        return to_array_reference(self.offsets), columns

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        offsets, columns = state
        vars(self).update(
            offsets=np.asarray(from_array_reference(offsets)),
            columns={name: from_array_reference(column) for name, column in columns.items()},
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> np.ndarray:
        """Each sample's number of rows."""
        return self.offsets[1:] - self.offsets[:-1]

    def take(self, indices: np.ndarray, mask: np.ndarray | bool = True) -> "Ragged":
        """Copy the samples at ``indices`` into memory, with no rows where ``mask`` is false."""
        starts = self.offsets[indices]
        sizes = (self.offsets[indices + 1] - starts) * mask
        offsets = np.concatenate([[0], sizes.cumsum()])
        rows = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(sizes)
        return Ragged(
            offsets, {name: _read_rows(column, rows) for name, column in self.columns.items()}
        )

    def get_sample_indices(self) -> np.ndarray:
        """Return the sample index of each row, like PyG's ``batch`` vector."""
        return np.arange(len(self)).repeat(self.sizes)

    def to_strings(self) -> list[str]:
        """Decode the strings that :meth:`from_strings` encoded."""
        utf8, offsets = self.columns["utf8"].tobytes(), self.offsets.tolist()
        return [utf8[start:end].decode() for start, end in pairwise(offsets)]


def _read_rows(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    values = np.asarray(column).take(rows, axis=0)
    # Mapped pages count towards the resident set size until they are released.
    is_large = column.nbytes > _MAX_RESIDENT_BYTES
    if is_large and isinstance(column.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        column.base.madvise(mmap.MADV_DONTNEED)
    return values


class FrameWriter:
    """Appends each sample's float32 rows to a column ``x``, in ``directory`` or in memory."""

    def __init__(self, directory: Path | None = None) -> None:
        self.width = 0
        self._directory = directory
        self._sizes: list[int] = []
        self._file: BinaryIO | None = None

    def append(self, frames: np.ndarray | None) -> None:
        """Append a sample. The first non-empty ``frames`` sets ``width``."""
        self._sizes.append(0 if frames is None else len(frames))
        if frames is not None and len(frames):
            file = self._file or self._open(frames.shape[1])
            file.write(np.ascontiguousarray(frames, "<f4").data)

    def finish(self) -> Ragged | None:
        """Finalize the header and return all samples, or ``None`` if there are no rows."""
        if self._file is None:
            return None
        with self._file as file:
            # NumPy pads its header so that the row count can grow in place.
            file.seek(0)
            self._write_header(file, sum(self._sizes))
            if self._directory is None:
                file.seek(0)
                return Ragged.from_sizes(self._sizes, x=np.load(file))
        save_array(self._directory / f"{_OFFSETS}.npy", Ragged.from_sizes(self._sizes).offsets)
        return Ragged.load(self._directory, ["x"])

    def close(self) -> None:
        """Close the file without finalizing it."""
        if self._file is not None:
            with suppress(OSError):  # on a full disk, flushing the discarded rows fails again
                self._file.close()

    def _open(self, width: int) -> BinaryIO:
        self.width = width
        if self._directory is not None:
            self._directory.mkdir(parents=True)
        self._file = (self._directory / "x.npy").open("wb") if self._directory else io.BytesIO()
        self._write_header(self._file, 0)
        return self._file

    def _write_header(self, file: BinaryIO, row_count: int) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, self.width)}
        npy.write_array_header_1_0(file, header)
