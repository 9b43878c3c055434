"""The JSON file that identifies a kgmsa directory and its format version."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from kgmsa.errors import DataError, KgmsaError, RunError
from kgmsa.utils.io import read_json, validate_json, write_json

T = TypeVar("T")


@dataclass(frozen=True)
class ManifestFormat:
    """The manifest format of one directory type.

    Args:
        directory_type: The directory type, such as ``"store"``.
        filename: The manifest's file name.
        version: The format version. Increment it when the directory's contents change, and
            make :meth:`read` migrate every earlier version.
        command: The CLI command that creates such a directory.
        error_class: The exception that :meth:`read` raises.
        defaults: The values of keys that earlier versions lack, for a manifest that has no
            dataclass.
    """

    directory_type: str
    filename: str
    version: int
    command: str
    error_class: type[KgmsaError]
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def exists_in(self, directory: Path) -> bool:
        """Return whether ``directory`` contains the manifest file."""
        return (directory / self.filename).is_file()

    def read(self, directory: Path) -> dict[str, Any]:
        """Return the manifest's contents, after validating its format and version."""
        path = directory / self.filename
        contents = read_json(path, self.error_class) if self.exists_in(directory) else None
        if (
            not isinstance(contents, dict)
            or contents.get("format") != f"kgmsa {self.directory_type}"
        ):
            problem = (
                f"is not a kgmsa {self.directory_type}" if directory.exists() else "does not exist"
            )
            raise self.error_class(
                f"{directory} {problem}; '{self.command}' creates a {self.directory_type}"
            )
        version = contents.get("format_version")
        if type(version) is not int or version < 1:
            raise self.error_class(f"{path} is corrupt (format_version is {version!r})")
        if version > self.version:
            raise self.error_class(
                f"{directory} has format version {version}, but this kgmsa "
                f"reads versions up to {self.version}; upgrade kgmsa"
            )
        return copy.deepcopy(dict(self.defaults)) | contents | {"format_version": self.version}

    def read_as(self, schema: type[T], directory: Path) -> T:
        """Return the manifest as an instance of the dataclass ``schema``."""
        contents = self.read(directory)
        return validate_json(schema, contents, directory / self.filename, self.error_class)

    def write(self, directory: Path, contents: Mapping[str, Any]) -> None:
        """Replace the manifest atomically."""
        header = {"format": f"kgmsa {self.directory_type}", "format_version": self.version}
        write_json(directory / self.filename, {**header, **contents})


STORE = ManifestFormat("store", "manifest.json", 4, "kgmsa preprocess", DataError)
RUN = ManifestFormat("run", "run.json", 7, "kgmsa train", RunError)
EXPORT = ManifestFormat("export", "export.json", 1, "kgmsa export", RunError)
ENSEMBLE = ManifestFormat("ensemble", "ensemble.json", 1, "kgmsa ensemble", RunError)
STUDY = ManifestFormat("study", "study.json", 2, "kgmsa compare", RunError)
SEARCH = ManifestFormat(
    "search", "search.json", 2, "kgmsa tune", RunError, {"tuned": "see search.json"}
)
