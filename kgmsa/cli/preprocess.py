"""The ``kgmsa preprocess`` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import kgmsa
from kgmsa.cli.options import (
    Column,
    Config,
    Device,
    Encoder,
    Encoding,
    Header,
    Set,
    SkipBadRows,
    Transcribe,
    parse_column_options,
)
from kgmsa.cli.output import print_result
from kgmsa.errors import ConfigError


def preprocess(
    dataset: Annotated[str, Option(metavar="NAME", help="table, or a dataset from 'kgmsa list'.")],
    raw: Annotated[
        list[str] | None,
        Option(
            metavar="PATH",
            help="The raw data. Default: datasets/NAME/raw. For one table per split, a directory "
            "or repeated SPLIT=FILE.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The store. Default: datasets/NAME/processed.")
    ] = None,
    encoder: Encoder = None,
    column: Column = None,
    skip_bad_rows: SkipBadRows = False,
    encoding: Encoding = None,
    header: Header = None,
    transcribe: Transcribe = None,
    device: Device = "auto",
    config: Config = None,
    set: Set = None,
) -> None:
    """Convert a dataset or a table to a store of graphs."""
    arguments = parse_column_options(**locals())
    arguments["raw"] = _parse_raw_options(raw or [])
    print_result(kgmsa.preprocess(**arguments))


def _parse_raw_options(values: list[str]) -> Path | dict[str, Path] | None:
    """Return the single path, or the file of each ``SPLIT=FILE``; ``None`` without ``values``."""
    from kgmsa.schema import SPLIT_NAMES  # imports NumPy, which --help does not need

    if not values:
        return None
    assignments = [value.partition("=") for value in values]
    files = {split: Path(file).expanduser() for split, _, file in assignments if file}
    if len(values) == 1 and (Path(values[0]).exists() or not files.keys() & SPLIT_NAMES):
        return Path(values[0])
    if len(files) < len(values):
        raise ConfigError(
            "a repeated --raw must be SPLIT=FILE with different splits, as in "
            f"--raw train=a.csv --raw test=b.csv, got {values}"
        )
    return files
