"""A study's statistics, as stored in ``summary.json``. All tables are derived from them."""

from dataclasses import dataclass
from pathlib import Path

from kgmsa.settings import parse_settings
from kgmsa.utils.io import read_json

SUMMARY_FILENAME = "summary.json"


@dataclass(frozen=True)
class Score:
    """The statistics of one metric over a model's seeds.

    Args:
        mean: The mean.
        sd: The sample standard deviation, or ``None`` for a single seed.
    """

    mean: float
    sd: float | None


@dataclass(frozen=True)
class Difference:
    """The difference in one metric between a model and the reference model.

    Args:
        mean: The model's mean score minus the reference model's.
        low: The lower bound of the 95% bootstrap confidence interval.
        high: The upper bound of that interval.
    """

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class ModelSummary:
    """The statistics of a model's finished runs.

    Args:
        name: The model or variant name.
        modalities: The input modalities.
        encoder: The text encoder name.
        seeds: The seeds of the finished runs.
        scores: The scores by split and metric.
        differences: The differences on the evaluation split, by metric. Empty for the reference
            model, and if the predictions of either model are missing.
        published: The paper's test scores, by metric.
        published_modalities: The input modalities of the published result.
        parameters: The total parameter count.
        encoder_parameters: The text encoder's parameter count, included in ``parameters``.
        train_seconds: The mean time per run spent in training steps.
    """

    name: str
    modalities: str
    encoder: str
    seeds: list[int]
    scores: dict[str, dict[str, Score]]
    differences: dict[str, Difference]
    published: dict[str, float]
    published_modalities: str
    parameters: int
    encoder_parameters: int
    train_seconds: float


@dataclass(frozen=True)
class Summary:
    """The statistics of a study's finished runs.

    Args:
        dataset: The dataset name, with the suffix ``(generated)`` for synthetic data.
        split: The split on which the models are compared.
        samples: The number of samples in ``split``.
        metrics: The metric names, starting with the main metric.
        reference: The name of the model that the others are compared with.
        models: The models that have a finished run.
        missing: The names of planned runs that have no result.
        hardware: The distinct devices and precisions of the runs.
        notes: Notes on text cleaning and non-standard splits.
        commands: The commands that reproduce the study.
        folds: The number of cross-validation folds, or ``None`` for the store's own splits. With
            folds, scores are those of each seed's pooled out-of-fold predictions.
    """

    dataset: str
    split: str
    samples: int
    metrics: list[str]
    reference: str
    models: list[ModelSummary]
    missing: list[str]
    hardware: list[str]
    notes: list[str]
    commands: list[str]
    folds: int | None = None


def load_summary(folder: Path) -> Summary:
    """Load a study's ``summary.json``.

    Args:
        folder: The study directory.

    Returns:
        The study's statistics.
    """
    return parse_settings(Summary, read_json(folder / SUMMARY_FILENAME))
