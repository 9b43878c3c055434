"""The ``kgmsa predict`` command."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

import kgmsa
from kgmsa.cli.context_options import Context, Target
from kgmsa.cli.options import (
    AllowCode,
    Audio,
    Column,
    Device,
    Encoding,
    Header,
    Image,
    Precision,
    RunDirectory,
    SkipBadRows,
    Transcribe,
    Video,
    parse_column_options,
)


def predict(
    run: RunDirectory,
    text: Annotated[str | None, Option("--text", help="A new sample's text.")] = None,
    context: Context = None,
    target: Target = None,
    image: Image = None,
    audio: Audio = None,
    video: Video = None,
    input: Annotated[
        Path | None, Option(metavar="FILE", help="A table of new samples, instead of --text.")
    ] = None,
    column: Column = None,
    skip_bad_rows: SkipBadRows = False,
    encoding: Encoding = None,
    header: Header = None,
    transcribe: Transcribe = None,
    data: Annotated[Path | None, Option(metavar="DIR", help="A store, instead of --text.")] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="The store's split. Default: test.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The CSV file. Default: standard output.")
    ] = None,
    device: Device = "auto",
    precision: Precision = None,
    allow_code: AllowCode = False,
) -> None:
    """Run inference on a new sample, a table or a store."""
    predictions = kgmsa.predict(**parse_column_options(**locals()))
    if out is None:
        echo(predictions.to_csv().encode(), nl=False)  # UTF-8 regardless of the locale
