"""Tables in JSON and JSON Lines files, and in sequences of mappings."""

import io
import json
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from kgmsa.errors import DataError
from kgmsa.utils.decoding import read_text
from kgmsa.utils.tables.header import is_position, make_position_names
from kgmsa.utils.tables.options import ReadOptions
from kgmsa.utils.tables.raw_table import RawTable, normalize_header_names


def read_json_table(path: Path, expected_names: Collection[str], options: ReadOptions) -> RawTable:
    """Read one JSON document, or one JSON object per line."""
    options.check_supported(path, supports_encoding=True)
    raw_table = RawTable(str(path), "line", [])
    text = read_text(path, raw_table.notes, options.encoding)
    first_character = text.lstrip()[:1]
    if first_character == "[" or (first_character and path.suffix.lower() == ".json"):
        try:
            document = json.loads(text, object_pairs_hook=_build_object)
        except (ValueError, RecursionError) as error:
            # JSON Lines files are often named .json too.
            if getattr(error, "msg", None) != "Extra data":
                raise DataError(f"{path} is not valid JSON: {error}") from error
        else:
            raw_table.unit = "entry"
            entries = _get_entries(path, document, expected_names)
            if entries and all(isinstance(entry, list) for entry in entries):
                return _fill_from_arrays(raw_table, entries, expected_names)
            if all(isinstance(entry, str | None) for entry in entries):
                entries = [{"text": entry} for entry in entries]
            return fill_from_mappings(raw_table, dict(enumerate(entries, 1)))
    objects = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                objects[number] = json.loads(line, object_pairs_hook=_build_object)
        except (ValueError, RecursionError) as error:
            raw_table.errors[number] = f"invalid JSON: {getattr(error, 'msg', error)}"
    return fill_from_mappings(raw_table, objects)


def fill_from_mappings(raw_table: RawTable, objects: Mapping[int, Any]) -> RawTable:
    """Set the header and the rows of ``raw_table`` from one mapping per row number."""
    rows = {}
    for number, cells in objects.items():
        if not isinstance(cells, Mapping):
            raw_table.errors[number] = f"expected an object, got {type(cells).__name__}"
        elif len(
            cells_by_name := dict(zip(normalize_header_names(cells), cells.values(), strict=True))
        ) < len(cells):
            raw_table.errors[number] = f"two keys differ only in case or whitespace: {list(cells)}"
        else:
            rows[number] = cells_by_name
    raw_table.header = list(dict.fromkeys(name for cells in rows.values() for name in cells))
    raw_table.rows = {
        number: list(map(cells.get, raw_table.header)) for number, cells in rows.items()
    }
    return raw_table


def _fill_from_arrays(
    raw_table: RawTable, arrays: list[list[Any]], expected_names: Collection[str]
) -> RawTable:
    """Fill ``raw_table`` from one array per row; the first is a header if it has expected names."""
    names = normalize_header_names(arrays[0])
    raw_table.has_header = any(name in expected_names and not is_position(name) for name in names)
    raw_table.header = names if raw_table.has_header else make_position_names(max(map(len, arrays)))
    for number, cells in islice(enumerate(arrays, 1), raw_table.has_header, None):
        raw_table.add_row(number, cells)
    return raw_table


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject a duplicate key, for which ``json.loads`` would silently drop an entry."""
    if len(result := dict(pairs)) < len(pairs):
        ((key, count),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs {count} times in one object")
    return result


def _get_entries(path: Path, document: Any, expected_names: Collection[str]) -> list[Any]:
    """Return the rows of ``document``.

    It is an array of rows, a single row, or an object that contains rows by id, columns by name,
    or one array of rows.
    """
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise DataError(f"{path} must contain a JSON array or object, not {document!r:.40}")
    match document:
        case {"columns": [*names], "data": [list(), *_] as rows}:  # pandas's orient="split"
            return [names, *rows]

    def has_expected_name(value: Any) -> bool:
        return isinstance(value, dict) and any(
            name in expected_names for name in normalize_header_names(value)
        )

    values = document.values()
    arrays = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if has_expected_name(document) and not any(map(has_expected_name, values)):
        if all(isinstance(value, dict | list) for value in values):
            return _transpose_columns(path, document)
        if not any(has_expected_name(array[0]) for array in arrays.values()):
            return [document]
    if len(arrays) > 1:
        keys = ", ".join(map(repr, list(arrays)[:5]))
        raise DataError(f"{path} has several arrays of rows ({keys}); merge them into one array")
    if arrays:
        return next(iter(arrays.values()))
    if not any(isinstance(value, dict) for value in values):
        return [document]
    return [
        {**entry, "id": key}
        if isinstance(entry, dict) and "id" not in normalize_header_names(entry)
        else entry
        for key, entry in document.items()
    ]


def _transpose_columns(path: Path, columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert ``{column: [value]}`` or ``DataFrame.to_json``'s ``{column: {index: value}}``."""
    if len({(type(values), len(values)) for values in columns.values()}) > 1:
        raise DataError(f"the columns in {path} differ in length or type")
    rows: dict[Any, dict[str, Any]] = {}
    for name, values in columns.items():
        for index, value in values.items() if isinstance(values, dict) else enumerate(values):
            rows.setdefault(index, {})[name] = value
    return list(rows.values())
