"""Plot a study's main metric."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from kgmsa.experiments.bootstrap import CONFIDENCE_LEVEL
from kgmsa.experiments.scoring import get_column_name
from kgmsa.experiments.summary import ModelSummary, Summary
from kgmsa.experiments.tables import (
    SPLIT_TITLES,
    describe_setup,
    get_model_setup,
    get_shared_setup,
)
from kgmsa.metrics import is_share, lower_is_better
from kgmsa.utils.plotting import create_percent_formatter, create_two_panel_figure, save_png


def plot_study(summary: Summary, table: pd.DataFrame, path: Path) -> None:
    """Plot each model's scores (left) and its difference from the reference model (right)."""
    models, metric = summary.models, summary.metrics[0]
    labels = [_format_label(summary, model) for model in models]
    row_height = 0.45 + 0.13 * (labels[0].count("\n") - 1)
    figure, score_axes, difference_axes = create_two_panel_figure(
        1.7 + row_height * len(models), describe_setup(summary)
    )
    for row_index, model in enumerate(models):
        run_scores = table[get_column_name(summary.split, metric)][table["model"] == model.name]
        _draw_scores(score_axes, row_index, summary, model, run_scores)
        if difference := model.differences.get(metric):
            difference_axes.plot(
                [difference.low, difference.high], [row_index, row_index], "|-", color="C0"
            )
            difference_axes.plot(difference.mean, row_index, "o", color="C0")
    difference_axes.axvline(0, color="grey", linestyle=":")

    direction = "lower" if lower_is_better(metric) else "higher"
    score_axes.set_xlabel(f"{SPLIT_TITLES[summary.split]} {metric}; {direction} is better")
    axis_label = f"difference from {summary.reference},\nwith {CONFIDENCE_LEVEL:.0%} CI"
    difference_axes.set_xlabel(axis_label, parse_math=False)
    score_axes.set_yticks(range(len(models)), labels, fontsize=8, parse_math=False)
    difference_axes.set_yticks([])
    for axes in score_axes, difference_axes:
        axes.set_ylim(len(models) - 0.5, -0.5)
        axes.locator_params("x", nbins=5)
        if is_share(metric):
            axes.xaxis.set_major_formatter(create_percent_formatter())
    handles = {
        label: handle for handle, label in zip(*score_axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, fontsize=8)
    save_png(figure, path)


def _draw_scores(
    axes: Axes, row_index: int, summary: Summary, model: ModelSummary, run_scores: pd.Series
) -> None:
    metric = summary.metrics[0]
    score = model.scores[summary.split][metric]
    y_offset = 0 if score.sd is None else 0.2
    axes.plot(
        run_scores, [row_index + y_offset] * len(run_scores), ".", color="grey", label="one seed"
    )
    if score.sd is not None:
        axes.errorbar(score.mean, row_index, xerr=score.sd, fmt="o", color="C0", label="mean ± SD")
    if metric in model.published:
        label = "published, with all modalities unless the variant uses a subset"
        axes.plot(
            model.published[metric], row_index, "D", color="C1", fillstyle="none", label=label
        )


def _format_label(summary: Summary, model: ModelSummary) -> str:
    shared_setup = get_shared_setup(summary)
    distinct_setup = {
        key: text for key, text in get_model_setup(model).items() if key not in shared_setup
    }
    lines = [f"seeds {text}" if key == "Seeds" else text for key, text in distinct_setup.items()]
    size_and_time_text = f"{model.parameters / 1e6:,.2f}M parameters, {model.train_seconds:,.0f} s"
    return "\n".join([model.name, *lines, size_and_time_text])
