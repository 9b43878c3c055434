"""Convert a summary to tables of strings and their captions, without markup."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from kgmsa.experiments.bootstrap import CONFIDENCE_LEVEL, RESAMPLE_COUNT
from kgmsa.experiments.summary import Difference, ModelSummary, Score, Summary
from kgmsa.metrics import is_share, lower_is_better

#: Omitted from the overview to limit its width.
_SECONDARY_METRICS = {"acc2_has0", "f1_has0", "acc3", "acc5", "acc7", "precision", "recall"}
SPLIT_TITLES = {"test": "test", "valid": "validation"}
_METHOD_CAPTION = (
    "Scores are the mean ± SD over seeds, and fractions are in percent. The epoch was selected on "
    f"validation. The {CONFIDENCE_LEVEL:.0%} confidence interval of a difference accounts for "
    "sampling and between-seed variance: it is a paired bootstrap of the scored samples "
    f"({RESAMPLE_COUNT:,} resamples), widened by Welch's t for the seeds. It is not corrected for "
    "multiple comparisons."
)
_POOLING_CAPTION = (
    "A seed's scores, and the differences with their intervals, come from the out-of-fold "
    "predictions of all folds, pooled. All parameters were refitted in each fold."
)

#: A row's cells by column name. Missing columns are rendered as empty cells.
Cells = dict[str, str]


@dataclass(frozen=True)
class TextTable:
    """A title and rows of cells. The first row is the header."""

    title: str
    rows: list[list[str]]

    def to_frame(self, escape: Callable[[str], str]) -> pd.DataFrame:
        """Return the rows as a data frame, with ``escape`` applied to each name and cell."""
        header, *rows = ([*map(escape, row)] for row in self.rows)
        return pd.DataFrame(rows, columns=header)


def build_overview_table(summary: Summary) -> TextTable:
    """Return the main scores, with the main metric's difference and validation score."""
    metrics = [metric for metric in summary.metrics if metric not in _SECONDARY_METRICS]
    main_metric = summary.metrics[0]

    def format_cells(model: ModelSummary) -> Cells:
        row = _format_setup(summary, model) | _format_scores(model.scores[summary.split], metrics)
        if model.differences:
            row[f"{main_metric} difference"] = _format_difference(
                main_metric, model.differences[main_metric]
            )
        if summary.split == "test":
            row[f"Validation {main_metric}"] = _format_score(
                main_metric, model.scores["valid"][main_metric]
            )
        return row

    title = f"Main {SPLIT_TITLES[summary.split]} scores"
    return _build_table(
        title, _build_rows(summary, format_cells) + _build_published_rows(summary, metrics)
    )


def build_detail_tables(summary: Summary) -> list[TextTable]:
    """Return the tables of all metrics per split, of the differences, and of the costs."""
    tables = [_build_split_table(summary, split) for split in summary.models[0].scores]
    differences = [
        {"Model": model.name}
        | {
            metric: _format_difference(metric, difference)
            for metric, difference in model.differences.items()
        }
        for model in summary.models
        if model.differences
    ]
    if differences:
        title = f"Differences from {summary.reference}, with {CONFIDENCE_LEVEL:.0%} CIs"
        tables.append(_build_table(title, differences))
    return [*tables, build_cost_table(summary)]


def build_cost_table(summary: Summary) -> TextTable:
    """Return each model's parameter counts and mean training time."""
    return _build_table("Parameters and time", _build_rows(summary, _format_cost))


def _build_split_table(summary: Summary, split: str) -> TextTable:
    rows = _build_rows(summary, lambda model: _format_scores(model.scores[split], summary.metrics))
    published = _build_published_rows(summary, summary.metrics) if split == "test" else []
    return _build_table(f"All {SPLIT_TITLES[split]} scores", rows + published)


def get_model_setup(model: ModelSummary) -> Cells:
    """Return the modalities, encoder and seeds that are reported with a model's scores."""
    seeds = ", ".join(map(str, model.seeds))
    return {"Modalities": model.modalities, "Encoder": model.encoder, "Seeds": seeds}


def get_shared_setup(summary: Summary) -> Cells:
    """Return the setup fields that are equal for all models, which the caption reports once."""
    first, *others = map(get_model_setup, summary.models)
    return {key: text for key, text in first.items() if all(other[key] == text for other in others)}


def _format_setup(summary: Summary, model: ModelSummary) -> Cells:
    shared = get_shared_setup(summary).keys() - {"Modalities"}
    return {key: text for key, text in get_model_setup(model).items() if key not in shared}


def _build_published_rows(summary: Summary, metrics: list[str]) -> list[Cells]:
    return [
        {"Model": f"{model.name}, published", "Modalities": model.published_modalities}
        | {
            metric: _format_published_score(metric, model.published[metric])
            for metric in metrics
            if metric in model.published
        }
        for model in summary.models
        if model.published
    ]


def _format_published_score(metric: str, value: float) -> str:
    return f"{100 * value if is_share(metric) else value:g}"


def _format_cost(model: ModelSummary) -> Cells:
    return {
        "Parameters": f"{model.parameters:,}",
        "Non-encoder parameters": f"{model.parameters - model.encoder_parameters:,}",
        "Training seconds": f"{model.train_seconds:,.1f}",
    }


def _build_rows(summary: Summary, format_cells: Callable[[ModelSummary], Cells]) -> list[Cells]:
    return [{"Model": model.name} | format_cells(model) for model in summary.models]


def _build_table(title: str, rows: list[Cells]) -> TextTable:
    longest_row = max(rows, key=len)
    header = list(longest_row)
    return TextTable(title, [header, *([row.get(key, "") for key in header] for row in rows)])


def _format_scores(scores: dict[str, Score], metrics: list[str]) -> Cells:
    return {metric: _format_score(metric, scores[metric]) for metric in metrics}


def _format_score(metric: str, score: Score) -> str:
    sd_suffix = "" if score.sd is None else f" ± {_format_number(metric, score.sd)}"
    return _format_number(metric, score.mean) + sd_suffix


def _format_difference(metric: str, difference: Difference) -> str:
    return "{} [{}, {}]".format(
        *(
            _format_number(metric, value, "+")
            for value in (difference.mean, difference.low, difference.high)
        )
    )


def _format_number(metric: str, value: float, sign: str = "") -> str:
    return f"{100 * value:{sign}.1f}" if is_share(metric) else f"{value:{sign}.3f}"


def describe_setup(summary: Summary) -> str:
    """Describe the dataset, the setup common to all runs, and the hardware."""
    samples = f"{summary.samples:,} {SPLIT_TITLES[summary.split]} samples"
    if summary.folds:
        samples = (
            f"the pooled out-of-fold predictions of {summary.folds}-fold cross-validation over "
            f"{summary.samples:,} {'samples' if summary.split == 'test' else 'non-test samples'}"
        )
    data = f"Data: {summary.dataset}, compared on {samples}."
    shared = [f"{key}: {text}." for key, text in get_shared_setup(summary).items()]
    return " ".join([data, *shared, *summary.notes, f"Hardware: {'; '.join(summary.hardware)}."])


def describe_method(summary: Summary) -> str:
    """Describe how the scores and the intervals are computed."""
    sentences = [_METHOD_CAPTION]
    if summary.folds:
        sentences.append(_POOLING_CAPTION)
        if summary.split == "test":
            sentences.append("Validation scores are means over the folds' validation splits.")
    return " ".join(sentences)


def describe_findings(summary: Summary) -> list[str]:
    """Return sentences on the main metric's confidence intervals and on missing results."""
    main_metric, models_by_comparison = summary.metrics[0], defaultdict(list)
    for model in summary.models:
        if model.name != summary.reference:
            comparison = _describe_difference(main_metric, model.differences.get(main_metric))
            models_by_comparison[comparison].append(model.name)
    sentences = [
        f"{comparison} {summary.reference} in {main_metric}: {'; '.join(names)}."
        for comparison, names in sorted(models_by_comparison.items())
    ]
    if single_seed_models := [model.name for model in summary.models if len(model.seeds) == 1]:
        sentences.append(
            "Single seed (no SD; the confidence interval excludes between-seed variance): "
            f"{'; '.join(single_seed_models)}."
        )
    if any(model.published for model in summary.models):
        sentences.append(
            "Published scores were not measured here. They use the original papers' encoders and "
            "features, and all modalities unless the Modalities column lists a subset."
        )
    if summary.missing:
        scope = ", and the other folds of their seeds" if summary.folds else ""
        sentences.append(
            f"Excluded unfinished or failed runs{scope}: {'; '.join(summary.missing)}."
        )
    return sentences


def _describe_difference(metric: str, difference: Difference | None) -> str:
    if difference is None:
        return "No confidence interval (predictions missing) for the difference from"
    if difference.low <= 0 <= difference.high:
        return "No clear difference from"
    return "Better than" if (difference.high < 0) == lower_is_better(metric) else "Worse than"
