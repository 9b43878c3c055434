"""The contents of a store's ``manifest.json``. The field names are its JSON keys."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator

from kgmsa.schema import Task

#: All store formats mark generated data with a note that has this prefix.
_GENERATED_NOTE_PREFIX = "generated data"


def _require_keys(**types: type) -> AfterValidator:
    """Return a validator for a dictionary whose other keys vary between versions."""

    def validate(values: dict[str, Any]) -> dict[str, Any]:
        for key, expected_type in types.items():
            if not isinstance(values.get(key), expected_type):
                raise ValueError(f"{key!r} must be of type {expected_type.__name__}")
        return values

    return AfterValidator(validate)


_ViewSettings = Annotated[
    dict[str, Any], _require_keys(encoder=str, max_tokens=int, cleaning=dict, knowledge=dict)
]


@dataclass(frozen=True)
class Provenance:
    """The inputs that determine a store's samples.

    Args:
        settings: The dataset name, the task, the reader's options and the feature settings.
        files: The SHA-256 of each input file, by name.
    """

    settings: Annotated[dict[str, Any], _require_keys(dataset=str, reader=dict)]
    files: dict[str, str]

    @property
    def reader_options(self) -> dict[str, Any]:
        """The options of the dataset reader that affect the samples."""
        return self.settings["reader"]


@dataclass(frozen=True)
class ViewNames:
    """The directory names of a word view and of its token view."""

    words: str
    tokens: str


@dataclass(frozen=True, kw_only=True)
class StoreManifest:
    """The metadata of a store.

    Args:
        skipped: The location and error of each skipped row. Format version 1 lacks it.
        dataset: The dataset name.
        task: The task that the labels belong to.
        fingerprint: A hash that identifies the samples.
        standard_sizes: The corpus's published split sizes, if it has any.
        notes: Messages for the store's summary.
        cleaned: The number of stripped frames and replaced values, by description.
        unreadable: The error message of each sample whose files could not be read.
        origin: The inputs that determine the samples.
        settings: The settings of the last ``preprocess`` call; ``None`` until one has finished.
        views: The views for ``settings``; ``None`` until then.
    """

    skipped: list[str] = field(default_factory=list)
    dataset: str
    task: Task
    fingerprint: str
    standard_sizes: list[int] | None
    notes: list[str]
    cleaned: dict[str, int]
    unreadable: dict[str, str]
    origin: Provenance
    settings: _ViewSettings | None = None
    views: ViewNames | None = None

    @property
    def is_generated(self) -> bool:
        """Whether the samples are generated data."""
        return any(note.startswith(_GENERATED_NOTE_PREFIX) for note in self.notes)
