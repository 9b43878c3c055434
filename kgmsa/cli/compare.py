"""The ``kgmsa compare`` command."""

from typing import Annotated

from typer import Option

import kgmsa
from kgmsa.cli import options
from kgmsa.cli.output import print_experiment


def compare(
    models: Annotated[
        str,
        Option(
            metavar="LIST",
            help="Model names or YAML files, such as mmkt,best.yaml. The first is the reference.",
        ),
    ],
    data: options.TrainingData = None,
    seeds: options.Seeds = 3,
    folds: options.Folds = None,
    out: options.StudyDirectory = None,
    validation_only: options.ValidationOnly = False,
    keep_runs: options.KeepRuns = False,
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
    """Compare models over several seeds."""
    print_experiment(kgmsa.compare(**locals()))
