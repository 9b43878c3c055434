"""The default directories, relative to the working directory."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

from kgmsa.errors import DataError, RunError
from kgmsa.registry import get_short_name
from kgmsa.utils.manifest import RUN, SEARCH, STORE, STUDY

DATASETS_DIRECTORY, RUNS_DIRECTORY, STUDIES_DIRECTORY = (
    Path("datasets"),
    Path("runs"),
    Path("studies"),
)


def get_raw_directory(dataset: str) -> Path:
    """Return the default directory of the raw files of ``dataset``."""
    return DATASETS_DIRECTORY / get_short_name(dataset) / "raw"


def get_store_directory(dataset: str) -> Path:
    """Return the default store directory of ``dataset``."""
    return DATASETS_DIRECTORY / get_short_name(dataset) / "processed"


def list_stores() -> list[Path]:
    """Return the stores in the default directories."""
    return sorted(filter(STORE.exists_in, DATASETS_DIRECTORY.glob("*/processed")))


def find_default_store() -> Path:
    """Return the only store in the default directories, or raise ``DataError``."""
    stores = list_stores()
    if not stores:
        raise DataError(
            f"found no store (preprocessed dataset) under {DATASETS_DIRECTORY}/; "
            "run 'kgmsa preprocess --dataset NAME' or pass --data"
        )
    if len(stores) > 1:
        choices = ", ".join(map(str, stores))
        raise DataError(
            f"found {len(stores)} stores under {DATASETS_DIRECTORY}/; pass --data with one of: "
            f"{choices}"
        )
    return stores[0]


def list_runs() -> list[Path]:
    """Return the runs in the default directory."""
    return sorted(filter(RUN.exists_in, RUNS_DIRECTORY.glob("[!.]*")))


def list_studies() -> list[Path]:
    """Return the studies and hyperparameter searches in the default directory."""
    return sorted(
        path
        for path in STUDIES_DIRECTORY.glob("*")
        if STUDY.exists_in(path) or SEARCH.exists_in(path)
    )


@dataclass(frozen=True)
class _RunTimestamp:
    """The ``created`` field of ``RunManifest``, which ``kgmsa list`` reads without torch."""

    created: str


def find_latest_run() -> Path:
    """Return the most recently created run."""
    if not (runs := list_runs()):
        raise RunError(
            f"there is no run under {RUNS_DIRECTORY}/ to resume; pass a run directory as --out"
        )
    return max(runs, key=lambda run: RUN.read_as(_RunTimestamp, run).created)


def create_run_directory(name: str) -> Path:
    """Create ``runs/<name>-<number>`` with the lowest unused number, starting at 1."""
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    for number in count(1):
        try:
            (path := RUNS_DIRECTORY / f"{name}-{number}").mkdir()
        except FileExistsError:
            continue
        break
    return path
