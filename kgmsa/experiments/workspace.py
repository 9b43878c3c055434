"""The output directory of a study or search, with a lock for exclusive write access."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kgmsa.errors import RunError
from kgmsa.experiments.tasks import Failure
from kgmsa.runs.lock import lock_directory
from kgmsa.settings import describe_differences, reject_changes
from kgmsa.utils.io import compute_fingerprint, create_temporary_path
from kgmsa.utils.logging import logger
from kgmsa.utils.manifest import ManifestFormat

#: The output files of a search.
BEST_CONFIG_FILENAME, TRIALS_FILENAME = "best.yaml", "trials.csv"
_FAILURE_LOG_FILENAME, _RUNS_DIRECTORY = "failures.log", "runs"


class Workspace:
    """The output directory of a study or search. The constructor writes no file."""

    def __init__(self, path: Path, manifest_format: ManifestFormat) -> None:
        # Ignore hidden files: a killed process may have left a lock file or a temporary file.
        is_new = not path.exists() or (path.is_dir() and not any(path.glob("[!.]*")))
        if not is_new and not manifest_format.exists_in(path):
            raise RunError(
                f"{path} exists and is not a kgmsa {manifest_format.directory_type}; "
                "use another output directory"
            )
        self.path, self._manifest_format = path, manifest_format
        #: The error message of each run that failed in this call, by run name.
        self.failures: dict[str, str] = {}

    def read_manifest(self) -> dict[str, Any] | None:
        """Return the manifest without its format keys, or ``None`` if it does not exist."""
        if not self._manifest_format.exists_in(self.path):
            return None
        contents = self._manifest_format.read(self.path)
        return {key: value for key, value in contents.items() if not key.startswith("format")}

    def write_manifest(self, contents: dict[str, Any]) -> None:
        """Replace the manifest."""
        self._manifest_format.write(self.path, contents)

    def check_unchanged(self, section: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        """Raise ``ConfigError`` if ``old`` and ``new`` differ in the manifest's ``section``."""
        reject_changes(self.path, section, describe_differences(old, new))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and hold its inter-process lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path):
            try:
                yield
            except KeyboardInterrupt:
                logger.info(f"interrupted; rerun the same command to resume {self.path}")
                raise
            finally:
                # Remove the empty directory only now: earlier, a worker may be writing to it.
                with suppress(OSError):
                    (self.path / _RUNS_DIRECTORY).rmdir()

    def record_failure(self, name: str, failure: Failure) -> None:
        """Log the failure of run ``name``, and append its traceback to ``failures.log``."""
        self.failures[name] = failure.message
        logger.warning(f"{name} failed: {failure.message}")
        with (self.path / _FAILURE_LOG_FILENAME).open("a", encoding="utf-8") as log:
            print(name, failure.traceback, sep="\n", file=log)

    def get_run_directory(self, name: str) -> Path:
        """Return the directory of the run called ``name``."""
        return self.path / _RUNS_DIRECTORY / name

    def delete_run(self, run_directory: Path) -> None:
        """Delete ``run_directory``."""
        # Rename first, so that an interrupted deletion leaves no partial run to resume.
        shutil.rmtree(run_directory.rename(create_temporary_path(run_directory.parent)))


def sanitize_filename(name: str) -> str:
    """Return a safe filename that is unique to ``name``, also on case-insensitive file systems."""
    if re.fullmatch(r"[a-z0-9_-]{1,40}", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9+]+', '-', name)[:40]}.{compute_fingerprint(name)[:6]}"


def create_failure_error(failures: dict[str, str], directory: Path) -> RunError:
    """Return the error that a command raises at its end if any runs failed."""
    names, log_path = "; ".join(failures), directory / _FAILURE_LOG_FILENAME
    return RunError(f"{len(failures)} run(s) failed ({names}); see {log_path} for the tracebacks")
