"""Read the columns whose default names often mean something else in a user's table."""

import re

import pandas as pd

from kgmsa.datasets.table import labels
from kgmsa.datasets.table.columns import UNIMODAL_COLUMNS
from kgmsa.datasets.table.rows import TableRows
from kgmsa.errors import ConfigError
from kgmsa.schema import CONTEXT, FOLD, TARGET, TEXT, Task

#: A target that nearly always occurs in its text cannot reveal a label that the text does not.
_MIN_MENTION_FRACTION = 0.9


def ignore_unusable_string_columns(rows: TableRows) -> None:
    """Ignore a ``target`` column that may be a label, and note which columns are read."""
    is_ambiguous = rows.column_names.get(TARGET) == TARGET and TARGET not in rows.mapped_columns
    if is_ambiguous and rows.has_values(TARGET) and not _are_targets_mentioned(rows.table):
        rows.ignore_column(TARGET)
        rows.notes.append(
            "the column 'target' is not read, because its values do not occur in the texts and "
            "may be labels; if they are entities or aspects, pass --column target=target"
        )
    for column in CONTEXT, TARGET, FOLD:
        if not rows.has_values(column):
            rows.ignore_column(column)
        elif rows.column_names[column] == column and column not in rows.mapped_columns:
            role = "defines the cross-validation folds" if column == FOLD else "is a model input"
            rows.notes.append(f"the column {column!r} {role}; --column {column}= disables it")


def read_unimodal_labels(rows: TableRows, task: Task) -> dict[str, dict[int, float]]:
    """Return the labels by modality and row number, and drop the rows with an invalid one."""
    labels_by_modality = {}
    for column, modality in UNIMODAL_COLUMNS.items():
        if not rows.has_values(column):
            continue
        name, is_mapped = rows.column_names[column], column in rows.mapped_columns
        if task.multilabel:
            if is_mapped:
                raise ConfigError(f"--column {column}={name} does not apply to a multilabel task")
            rows.notes.append(f"the column {name!r} is not read: the task is multilabel")
            continue
        cells = rows.table[column][rows.table[column] != ""]
        values, errors = labels.read_labels(cells, task)
        if not is_mapped and 2 * len(errors) > len(cells):
            rows.notes.append(f"the column {name!r} is not read: its values are not labels")
            continue
        rows.drop_invalid_rows(
            {row: f"in the column {name!r}, {message}" for row, message in errors.items()}
        )
        rows.notes.append(f"the column {name!r} has the {modality} labels")
        labels_by_modality[modality] = values.to_dict()
    return labels_by_modality


def _are_targets_mentioned(table: pd.DataFrame) -> bool:
    """Return whether the targets occur in their texts. Uses the training rows, if there are any."""
    table = table[table[TARGET] != ""].reindex(columns=[TARGET, TEXT, "split"], fill_value="")
    if (is_training := table["split"].map(str.lower) == "train").any():
        table = table[is_training]
    mention_count = sum(
        _is_mentioned(target.casefold(), text.casefold())
        for target, text in zip(table[TARGET], table[TEXT], strict=True)
    )
    return mention_count >= _MIN_MENTION_FRACTION * len(table)


def _is_mentioned(target: str, text: str) -> bool:
    # A number or a single Latin letter is a code, and occurs in a text by chance.
    return target in text and not re.fullmatch(r"[-+.,\d]+|[a-z]", target)
