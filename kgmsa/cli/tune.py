"""The ``kgmsa tune`` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import kgmsa
from kgmsa.cli import options
from kgmsa.cli.output import print_experiment


def tune(
    data: options.TrainingData = None,
    model: options.Model = None,
    trials: Annotated[int, Option(metavar="N", help="The total number of trials.")] = 30,
    out: options.StudyDirectory = None,
    space: Annotated[
        Path | None, Option(metavar="FILE", help="A YAML search space. Default: the model's.")
    ] = None,
    jobs: options.Jobs = 1,
    encoder: options.Encoder = None,
    modalities: options.Modalities = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    config: options.Config = None,
    set: options.Set = None,
) -> None:
    """Search for the hyperparameters with the best validation score."""
    print_experiment(kgmsa.tune(**locals()))
