"""The ``kgmsa ablate`` command."""

from typing import Annotated

from typer import Option

import kgmsa
from kgmsa.cli import options
from kgmsa.cli.output import print_experiment


def ablate(
    data: options.TrainingData = None,
    model: options.Model = None,
    suite: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="paper, modalities or a YAML file; repeatable. "
            "Default: paper if the model defines ablations, else modalities.",
        ),
    ] = None,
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
    """Compare a model with its ablated variants."""
    print_experiment(kgmsa.ablate(**locals()))
