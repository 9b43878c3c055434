"""The ``kgmsa explain`` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import kgmsa
from kgmsa.cli.context_options import Context, Target
from kgmsa.cli.options import AllowCode, Audio, Device, Image, RunDirectory, Transcribe, Video
from kgmsa.cli.output import print_result


def explain(
    run: RunDirectory,
    text: Annotated[str | None, Option("--text", help="The text to explain.")] = None,
    context: Context = None,
    target: Target = None,
    image: Image = None,
    audio: Audio = None,
    video: Video = None,
    transcribe: Transcribe = None,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="The store for --id. Default: the run's training store."),
    ] = None,
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="A sample ID in the store.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The output HTML file.")] = None,
    device: Device = "auto",
    allow_code: AllowCode = False,
) -> None:
    """Explain one prediction in a self-contained HTML report."""
    print_result(kgmsa.explain(**locals()))
