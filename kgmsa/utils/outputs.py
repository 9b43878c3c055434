"""Validate and write the output files whose paths the user specifies."""

import re
from pathlib import Path
from typing import NamedTuple

from kgmsa.errors import ConfigError
from kgmsa.utils.io import write_text

_MAX_LINE_LENGTH = 1_000_000
_UNSUPPORTED_SUFFIXES = ".tsv", ".xls", ".xlsx", ".parquet", ".json", ".jsonl", ".pdf", ".png"


class OutputFormat(NamedTuple):
    """An output file's extension, and a regular expression that matches its entire first line."""

    suffix: str
    first_line_pattern: str


# A file with a user-added column does not match, so it is never overwritten.
PREDICTIONS = OutputFormat(
    ".csv", r'id,prediction(,p_[^,]*|,"p_([^"]|"")*"|,score_\w+|,weight_\w+|,transcript)*'
)
LABELED_PREDICTIONS = OutputFormat(".csv", f"{PREDICTIONS.first_line_pattern}(,label)?")
HTML_REPORT = OutputFormat(".html", "<!doctype html><!-- kgmsa -->.*")


def check_output_path(path: str | Path | None, output_format: OutputFormat) -> None:
    """Raise ``ConfigError`` unless ``path`` is new, empty or an output in ``output_format``."""
    if path and Path(path).is_dir():
        raise ConfigError(f"output path {path} is a directory; expected a file path")
    if path and Path(path).suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise ConfigError(
            f"unsupported extension {Path(path).suffix!r} in output path {path}; "
            f"use {output_format.suffix}"
        )
    if path and Path(path).is_file():
        with Path(path).open(encoding="utf-8", errors="replace") as file:
            first_line = file.readline(_MAX_LINE_LENGTH)
        if first_line and not re.fullmatch(
            output_format.first_line_pattern, first_line.rstrip("\n")
        ):
            raise ConfigError(
                f"refusing to overwrite {path}: it is not a {output_format.suffix} file written by "
                "kgmsa; use another output path"
            )


def write_output(path: str | Path, text: str, output_format: OutputFormat) -> None:
    """Write a file atomically, or write into a pipe or device."""
    check_output_path(path := Path(path), output_format)
    if path.exists() and not path.is_file():
        path.write_text(text, "utf-8")
    else:
        write_text(path.resolve(), text)
