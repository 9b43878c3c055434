"""Infer the task from a table's labels, and parse them."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd

from kgmsa.errors import ConfigError, DataError
from kgmsa.schema import Task
from kgmsa.utils.tables import format_cell, parse_number

TaskChoice = Literal["auto", "classification", "regression", "multilabel"]

#: Labels with at most this many distinct integers are treated as class codes.
MAX_CODES = 10
_MAX_LISTED_CLASSES = 10
MAX_CLASSES = 1000
_MAX_REGRESSION_BINS = 5
_ZERO_PADDED = re.compile(r"0\d+")
#: Integer formats: ``2``, ``+2``, ``2.0`` and NumPy's ``2.000e+00``.
_INTEGER_PATTERN = re.compile(r"[-+−]?(?:(?:0|[1-9]\d{0,99})(?:[.,]0+)?|\d\.\d+[eE]\+\d\d)")
_OTHER_SEPARATORS = re.compile(r"[ /+&]+")
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def infer_task(labels: pd.Series, choice: TaskChoice, classes: Sequence[object]) -> Task:
    """Infer the task from training ``labels``, subject to ``choice`` and ``classes``.

    Multilabel cells are the JSON lists of ``MultilabelRows``.
    """
    if classes:
        return _create_classification_task(classes, choice)
    if choice == "multilabel":
        return _infer_multilabel_task(labels)
    numbers = _parse_numbers(labels).dropna()
    are_numbers = 2 * len(numbers) >= len(labels)
    if choice == "regression" or (
        choice == "auto" and are_numbers and not _are_class_codes(labels, numbers)
    ):
        return Task()
    if choice == "auto":  # a few names among numbers, or the reverse, are invalid rows
        labels = labels[labels.index.isin(numbers.index) == are_numbers]
    return Task(_infer_class_names(labels.tolist()))


def _infer_multilabel_task(labels: pd.Series) -> Task:
    names = _infer_class_names(chain.from_iterable(map(json.loads, labels.tolist())))
    keys = {*map(_compute_label_key, names)}
    for name in names:
        parts = _OTHER_SEPARATORS.split(name)
        if len(parts) > 1 and {*map(_compute_label_key, parts)} <= keys:
            raise DataError(
                f"the label {name[:40]!r} may be one class or several; separate classes with "
                "commas, or list them in reader.classes"
            )
    return Task(names, multilabel=True)


def read_labels(labels: pd.Series, task: Task) -> tuple[pd.Series, dict[int, str]]:
    """Return each row's regression target, class index or indicator tuple, and errors by row."""
    if task.multilabel:
        return _read_indicators(labels, task.classes)
    if task.is_regression:
        values = _parse_numbers(labels)
        message = "is not a number; if the labels are classes, --set reader.task=classification"
    else:
        values = labels.map(_match_classes(labels.unique(), task.classes))
        message = (
            f"is not one of the classes {', '.join(task.classes[:_MAX_LISTED_CLASSES])}; if it is "
            "valid, "
            "set reader.classes or reader.task"
        )
    errors = {
        row: f"the label {cell[:40]!r} {message}" for row, cell in labels[values.isna()].items()
    }
    return values.astype(float), errors


def _read_indicators(labels: pd.Series, classes: Sequence[str]) -> tuple[pd.Series, dict[int, str]]:
    names_by_cell = {cell: json.loads(cell) for cell in labels.unique()}
    class_indices = _match_classes({*chain.from_iterable(names_by_cell.values())}, classes)
    indicators, messages = {}, {}
    for cell, names in names_by_cell.items():
        indices = {class_indices[name] for name in names}
        indicators[cell] = tuple(int(index in indices) for index in range(len(classes)))
        for name in names:
            if np.isnan(class_indices[name]):
                messages[cell] = (
                    f"the label {name[:40]!r} is not one of the classes "
                    f"{', '.join(classes[:_MAX_LISTED_CLASSES])}; if it is valid, set "
                    "reader.classes"
                )
    values = pd.Series([indicators[cell] for cell in labels.tolist()], labels.index, object)
    return values, {row: messages[cell] for row, cell in labels.items() if cell in messages}


def _stack_indicators(values: pd.Series, task: Task) -> np.ndarray:
    return np.array(values.tolist(), bool).reshape(-1, len(task.classes))


def find_rarest_classes(indicators: np.ndarray) -> np.ndarray:
    """Return each row's rarest class, which is the hardest to distribute; -1 if it has none."""
    rarest = np.where(indicators, indicators.sum(axis=0), np.inf).argmin(axis=1)
    return np.where(indicators.any(axis=1), rarest, -1)


def compute_strata(values: pd.Series, task: Task, choice: TaskChoice) -> pd.Series:
    """Return each row's stratum.

    Any subset of the rows that covers every stratum infers the same task as all rows.
    """
    if task.multilabel:
        return pd.Series(find_rarest_classes(_stack_indicators(values, task)), values.index)
    if not task.is_regression:
        return values
    ranks, is_integer = values.rank(method="dense") - 1, values % 1 == 0
    if choice == "auto" and is_integer.all():
        return ranks * (MAX_CODES + 1) // (ranks.max() + 1)
    bin_count = np.clip(len(values) // 20, 1, _MAX_REGRESSION_BINS)
    return (
        2 * (values.rank(pct=True) * bin_count).clip(upper=bin_count - 1).astype(int) + is_integer
    )


def get_required_classes(values: pd.Series, task: Task) -> np.ndarray:
    """Return each row's index among the classes that every split must have.

    For regression, the targets are binarized at the median, so that no split is constant.
    A multilabel task requires only that no split is empty.
    """
    if task.multilabel:
        return np.zeros(len(values), np.int64)
    if task.is_regression:
        masks = values > values.median(), values >= values.median()
        values = min(masks, key=lambda is_high: abs(is_high.mean() - 0.5))
    return values.factorize(sort=True)[0]


def describe_task(task: Task, values: pd.Series) -> str:
    """Describe ``task`` and the distribution of the training labels ``values``."""
    if task.is_regression:
        return f"scores from {values.min():g} to {values.max():g}" if len(values) else "scores"
    counts = (
        dict(enumerate(_stack_indicators(values, task).sum(axis=0).tolist()))
        if task.multilabel
        else values.value_counts()
    )
    class_list = ", ".join(
        f"{name} ({counts.get(index, 0):,})" if len(values) else name
        for index, name in enumerate(task.classes)
    )
    positive_suffix = (
        f", of which {task.classes[1]} is the positive class" if task.is_binary else ""
    )
    return f"the {'multilabel ' if task.multilabel else ''}classes {class_list}{positive_suffix}"


def _parse_numbers(labels: pd.Series) -> pd.Series:
    return labels.map({label: parse_number(label) for label in labels.unique()}).astype(float)


def _are_class_codes(labels: pd.Series, numbers: pd.Series) -> bool:
    if not (numbers % 1 == 0).all():
        return False
    return numbers.nunique() <= MAX_CODES or any(map(_ZERO_PADDED.fullmatch, labels.unique()))


def _normalize_label(label: str) -> str:
    """Return one spelling for ``1`` and ``1.0``; leave ``01``, ``1.10`` and ``1e3`` unchanged."""
    if _INTEGER_PATTERN.fullmatch(label):
        number = Decimal(label.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if number == int(number):
            return str(int(number))
    return " ".join(unicodedata.normalize("NFC", label).split())


def _match_classes(labels: Iterable[str], classes: Sequence[str]) -> dict[str, float]:
    """Map each label to the index of the class with its name, or else of the one with its value."""
    indices = {_compute_label_key(name): index for index, name in enumerate(classes)}
    numbers = np.array([parse_number(name) for name in classes])

    def find_index(label: str) -> float:
        if (key := _compute_label_key(label)) in indices:
            return indices[key]
        # A spreadsheet saves 01 as 1, and 0.5 as 0,5.
        matches = np.flatnonzero(numbers == parse_number(label))
        return matches[0] if len(matches) == 1 else np.nan

    return {label: find_index(label) for label in labels}


def _compute_label_key(label: str) -> str:
    return unicodedata.normalize("NFKC", _normalize_label(label)).casefold().removesuffix(".")


def _infer_class_names(labels: Iterable[str]) -> tuple[str, ...]:
    """Return each class's most frequent spelling: numbers by value, then names alphabetically."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for label, count in Counter(labels).items():
        counts[_normalize_label(label)] += count
    for name, _ in counts.most_common():
        names.setdefault(_compute_label_key(name), name)
    order = sorted(names, key=lambda key: (np.nan_to_num(parse_number(key), nan=np.inf), key))
    if not 2 <= len(order) <= MAX_CLASSES:
        example = f", such as {names[order[0]][:40]!r}" if order else ""
        raise DataError(
            f"the training labels have {len(order):,} class(es){example}, "
            f"but there must be 2 to {MAX_CLASSES:,}; check the label column"
        )
    return tuple(names[key] for key in order)


def _create_classification_task(classes: Sequence[object], choice: TaskChoice) -> Task:
    names = tuple(_normalize_label(format_cell(name)) for name in classes)
    if choice == "regression" or len({*map(_compute_label_key, names)} - {""}) < max(len(names), 2):
        raise ConfigError(
            "reader.classes requires two or more different names and a classification task, "
            f"got {list(names)} with reader.task={choice}"
        )
    return Task(names, multilabel=choice == "multilabel")


def find_ambiguous_commas(labels: pd.Series, training_labels: pd.Series) -> dict[int, str]:
    """Map rows like ``1,234`` to an error, unless ``training_labels`` have decimal commas."""
    with_comma = [
        cell
        for cell in training_labels.unique()
        if "," in cell and not np.isnan(parse_number(cell))
    ]
    if not all(map(_AMBIGUOUS_COMMA_PATTERN.fullmatch, with_comma)):
        return {}
    ambiguous = list(filter(_AMBIGUOUS_COMMA_PATTERN.fullmatch, labels.unique()))
    return {
        row: f"the label {cell!r} is ambiguous; write it with a decimal point, or no comma"
        for row, cell in labels[labels.isin(ambiguous)].items()
    }
