"""The ``kgmsa evaluate`` command."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import kgmsa
from kgmsa.cli.options import (
    AllowCode,
    Column,
    Device,
    Encoding,
    Header,
    Precision,
    RunDirectory,
    SkipBadRows,
    Split,
    Transcribe,
    parse_column_options,
)
from kgmsa.cli.output import print_result


def evaluate(
    run: RunDirectory,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="The store. Default: the run's training store.")
    ] = None,
    split: Split = "test",
    input: Annotated[
        Path | None, Option(metavar="FILE", help="A labeled table, instead of --data.")
    ] = None,
    column: Column = None,
    skip_bad_rows: SkipBadRows = False,
    encoding: Encoding = None,
    header: Header = None,
    transcribe: Transcribe = None,
    as_json: Annotated[bool, Option("--json", help="Print one flat JSON object.")] = False,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write an HTML report for the split.")
    ] = None,
    robustness: Annotated[
        bool,
        Option(
            "--robustness", help="Also evaluate with removed, shuffled, dropped or noisy inputs."
        ),
    ] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The output directory of --robustness. Default: RUN."),
    ] = None,
    device: Device = "auto",
    precision: Precision = None,
    allow_code: AllowCode = False,
) -> None:
    """Evaluate a run on one split, or on a labeled table."""
    arguments = parse_column_options(**locals())
    del arguments["as_json"]
    result = kgmsa.evaluate(**arguments)
    if as_json:
        print(result.describe(), file=sys.stderr)
    robustness_metrics = result.robustness.flat() if result.robustness else {}
    print_result(json.dumps(result.metrics | robustness_metrics) if as_json else result)
