"""Map the standard column names (``text``, ``label`` and so on) to a table's columns."""

from collections.abc import Mapping
from typing import Any

from kgmsa.errors import ConfigError, DataError
from kgmsa.features.source_types import PRECOMPUTED, SOURCE_TYPES
from kgmsa.schema import CONTEXT, FOLD, GROUP, MODALITIES, STRING_FIELDS, TARGET, Record
from kgmsa.utils.tables import RawTable
from kgmsa.utils.tables.header import is_numbered_header, is_position

#: The ``Record`` field for each column of paths.
FILE_COLUMNS = {
    "image": "image",
    "audio": "sound",
    "video": "video",
    "audio_features": "audio_features",
    "vision_features": "vision_features",
}
#: The columns whose cells may contain a modality's frames instead of a path.
FRAME_COLUMNS = {
    column: modality
    for column, field in FILE_COLUMNS.items()
    for modality, source_type in SOURCE_TYPES[field].items()
    if source_type == PRECOMPUTED
}
INPUT_COLUMNS = ("text", *FILE_COLUMNS)
DIALOGUE, TURN = "dialogue", "turn"
#: The modality of each column of unimodal labels.
UNIMODAL_COLUMNS = {f"{modality}_label": modality for modality in MODALITIES}
#: The columns that stores of format 2 and earlier were created from.
BASE_COLUMNS = ("id", "label", "split", GROUP, *INPUT_COLUMNS)
COLUMNS = (*BASE_COLUMNS, CONTEXT, TARGET, FOLD, DIALOGUE, TURN, *UNIMODAL_COLUMNS)
SPEAKER_COLUMN_NAMES = "speaker", "speaker_id"
# Separate header names for two Record fields: unlike a table's target and group columns, a
# Record's target is never a label, and its group may span splits.
_RECORD_NAMES = {TARGET: "record.target", GROUP: "record.group"}
_ALIASES = {
    GROUP: (*SPEAKER_COLUMN_NAMES, "video_id", _RECORD_NAMES[GROUP]),
    TARGET: (_RECORD_NAMES[TARGET],),
}

#: Maps a standard column to a header name or 1-based position; ``None`` disables the column.
ColumnNames = Mapping[str, str | int | None]


def convert_to_row(sample: Any) -> Any:
    """Convert a ``Record`` to a table row; return any other ``sample`` unchanged."""
    if not isinstance(sample, Record):
        return sample
    if sample.attributes:
        raise DataError(
            f"record {sample.id!r} has attribute words, which tables do not support; write a reader"
        )
    row = {column: getattr(sample, column) for column in ("id", "text", "split", "label")}
    row |= {column: getattr(sample, field) for column, field in FILE_COLUMNS.items()}
    strings = {_RECORD_NAMES.get(name, name): getattr(sample, name) for name in STRING_FIELDS}
    row |= {name: cell for name, cell in strings.items() if not isinstance(cell, str) or cell}
    row |= {f"{modality}_label": label for modality, label in sample.unimodal_labels.items()}
    frames = {column: getattr(sample, modality) for column, modality in FRAME_COLUMNS.items()}
    return row | {column: cell for column, cell in frames.items() if cell is not None}


def get_candidate_names(
    user_columns: ColumnNames, run_columns: ColumnNames
) -> dict[str, tuple[str, ...]]:
    """Return the candidate header names of each standard column, in order of preference.

    Args:
        user_columns: The user's mapping, which replaces the default names.
        run_columns: The mapping of a run's training table, which adds to the default names.
    """
    run_columns, user_columns = (
        normalize_column_names(run_columns),
        normalize_column_names(user_columns),
    )
    merged_columns = run_columns | user_columns
    # A name maps to one column, except that any column may also be the group column.
    reserved_names = {name for column, name in merged_columns.items() if column != "group"}
    names = {}
    for column in COLUMNS:
        default_names = [
            name for name in (column, *_ALIASES.get(column, ())) if name not in reserved_names
        ]
        if column in user_columns or merged_columns.get(column) == "":
            default_names = []
        names[column] = tuple(filter(None, [merged_columns.get(column), *default_names]))
    return names


def normalize_column_names(names: ColumnNames) -> dict[str, str]:
    """Validate the keys of ``names``, and strip and lowercase its values like a header."""
    for column in names:
        if column not in COLUMNS:
            raise ConfigError(
                f"unknown key {column!r} in columns; expected one of: {', '.join(COLUMNS)}"
            )
    # 0 is the name of pandas's first unnamed column.
    return {
        column: "" if name is None else str(name).strip().lower() for column, name in names.items()
    }


def get_positions(user_columns: ColumnNames) -> list[int]:
    """Return the column positions among the user's names."""
    return [
        int(name) for name in normalize_column_names(user_columns).values() if is_position(name)
    ]


def drop_positions(run_columns: ColumnNames, raw_table: RawTable) -> ColumnNames:
    """Remove a run's positions, which in another table may select a different column."""
    if raw_table.has_header and is_numbered_header(raw_table.header):
        return run_columns
    names = normalize_column_names(run_columns)
    return {column: name for column, name in names.items() if not is_position(name)}


def find_column_indices(
    raw_table: RawTable, names: Mapping[str, tuple[str, ...]], user_columns: ColumnNames
) -> dict[str, int]:
    """Return the index in the header of each column that the table has."""
    # A name in the header takes precedence over a position.
    indices_by_position = {
        column: int(name) - 1
        for column, name in normalize_column_names(user_columns).items()
        if is_position(name)
        and name not in raw_table.header
        and 1 <= int(name) <= len(raw_table.header)
    }
    reserved_indices = {index for column, index in indices_by_position.items() if column != "group"}
    indices = {}
    for column, candidate_names in names.items():
        name = next((name for name in candidate_names if name in raw_table.header), None)
        if column in indices_by_position:
            indices[column] = indices_by_position[column]
        elif name is None and column in user_columns and candidate_names:
            raise build_missing_column_error(
                raw_table, f"{user_columns[column]!r}, which was specified for {column}"
            )
        elif name is not None:
            try:
                index = raw_table.get_column_index(name)
            except DataError as error:
                raise DataError(f"{error}; select one with --column {column}=POSITION") from error
            if column in user_columns or index not in reserved_indices:
                indices[column] = index
    return indices


def build_missing_column_error(raw_table: RawTable, description: str) -> DataError:
    """Build the error for a missing column."""
    if not raw_table.has_header:
        return DataError(
            f"{raw_table.name} has no column {description}; it has no header, and "
            f"{len(raw_table.header)} column(s) that are numbered from 1"
        )
    header = ", ".join(repr(name[:40]) for name in raw_table.header[:20] if name)
    return DataError(
        f"{raw_table.name} has no column {description}; its header is {header or 'empty'}. If the "
        "header row is missing, select columns by 1-based position, as in --column text=2"
    )
