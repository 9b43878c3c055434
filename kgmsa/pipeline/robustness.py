"""Evaluate a run on perturbed inputs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from torch_geometric.transforms import Compose

from kgmsa.data import DropFrames, GraphDataset, NoiseFrames, RemoveModality, ShuffleModality
from kgmsa.data.dataset import Transform
from kgmsa.errors import ConfigError
from kgmsa.metrics import is_share, metric_names, score
from kgmsa.runs.predictor import Predictor
from kgmsa.schema import MODALITIES, SEQUENCE_NODES, TEXT, Task
from kgmsa.utils.logging import logger
from kgmsa.utils.notebook import render_table
from kgmsa.utils.outputs import OutputFormat, check_output_path, write_output
from kgmsa.utils.tables import format_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RATES = 0.2, 0.4, 0.6, 0.8
_CONDITION_COLUMNS = ["damage", "modality", "rate"]
_COLORS = {modality: f"C{index}" for index, modality in enumerate(MODALITIES)}
_LINE_STYLES = {"dropped": "o-", "noised": "s--"}


@dataclass(frozen=True)
class Robustness:
    """The metrics of a run on perturbed inputs.

    Args:
        table: The columns ``damage``, ``modality``, ``rate`` and one per metric. ``damage`` is the
            perturbation: ``none`` in the first row, then ``removed``, ``shuffled``, ``dropped``
            or ``noised``.
    """

    table: pd.DataFrame

    def flat(self) -> dict[str, float]:
        """Return the metrics on perturbed inputs, with keys such as ``dropped/audio/0.4/mae``."""
        metrics = self.table[1:].set_index(_CONDITION_COLUMNS).stack()
        return {"{}/{}/{:g}/{}".format(*key): value for key, value in metrics.items()}

    def _repr_html_(self) -> str:
        return render_table(self.table)

    def __str__(self) -> str:
        formatted = self.table.assign(rate=self.table["rate"].map("{:.0%}".format))
        return formatted.to_string(index=False, float_format="{:.4f}".format)


def measure_robustness(
    predictor: Predictor,
    dataset: GraphDataset,
    labels: np.ndarray,
    baseline_metrics: dict[str, float],
) -> Robustness:
    """Evaluate ``dataset`` once for each perturbation that applies to the run's modalities."""
    rows = [["none", "", 0.0, *baseline_metrics.values()]]
    # The run's transforms are applied last, so that their edges connect the perturbed nodes.
    run_transforms = [dataset.transform] if dataset.transform else []
    for perturbation, modality, rate, transform in _generate_perturbations(predictor, dataset):
        perturbed_dataset = dataset.with_transform(Compose([transform, *run_transforms]))
        outputs = predictor.infer(perturbed_dataset).scores
        metrics = score(predictor.run.task, labels, predictor.calibration.predict_labels(outputs))
        rows.append([perturbation, modality, rate, *metrics.values()])
    return Robustness(pd.DataFrame(rows, columns=[*_CONDITION_COLUMNS, *baseline_metrics]))


def _generate_perturbations(
    predictor: Predictor, dataset: GraphDataset
) -> Iterator[tuple[str, str, float, Transform]]:
    builder = predictor.run.builder
    modalities = [
        modality
        for modality in predictor.run.config.modalities
        if dataset.sizes(SEQUENCE_NODES[modality]).any()
    ]
    for modality in modalities:
        yield "removed", modality, 1.0, RemoveModality(modality, builder.tokenizer.encode("").ids)
    for modality in modalities:
        yield "shuffled", modality, 1.0, ShuffleModality(modality, dataset)
    frame_modalities = [modality for modality in modalities if modality != TEXT]
    for modality, rate in product(frame_modalities, RATES):
        yield "dropped", modality, rate, DropFrames(modality, rate)
    for modality, rate in product(frame_modalities, RATES):
        if builder.inputs[modality].width:  # Attribute words have no feature vectors.
            yield "noised", modality, rate, NoiseFrames(modality, rate)


@dataclass(frozen=True)
class RobustnessFiles:
    """The output paths of the robustness table and plot."""

    table: Path
    plot: Path
    output_format: OutputFormat

    @classmethod
    def prepare_paths(cls, output_directory: Path, split: str, task: Task) -> Self:
        """Check before evaluation that both files are writable and overwrite no unrelated file."""
        output_format = OutputFormat(
            ".csv", ",".join([*_CONDITION_COLUMNS, *metric_names(task), "scored"])
        )
        files = cls(
            output_directory / f"robustness-{split}.csv",
            output_directory / f"robustness-{split}.png",
            output_format,
        )
        check_output_path(files.table, output_format)
        if files.plot.exists() and not files.table.exists():
            raise ConfigError(
                f"{files.plot} exists without {files.table.name}; use another output directory"
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        if not os.access(output_directory, os.W_OK):
            raise ConfigError(
                f"output directory {output_directory} is not writable; pass another as --out"
            )
        return files

    def write(self, robustness: Robustness, caption: str) -> None:
        """Write the table and the plot. ``caption`` identifies the run and the data."""
        table = robustness.table.assign(scored=caption)
        write_output(self.table, format_csv(table), self.output_format)
        _plot_robustness(
            robustness.table, table.columns[len(_CONDITION_COLUMNS)], caption, self.plot
        )
        logger.info(f"wrote {self.table} and {self.plot}")


def _plot_robustness(table: pd.DataFrame, metric: str, caption: str, path: Path) -> None:
    """Plot ``metric`` in two panels: by modality perturbation, and by frame perturbation rate."""
    # Imported lazily, because matplotlib is slow to import.
    from kgmsa.utils.plotting import create_percent_formatter, create_two_panel_figure, save_png

    figure, modality_axes, frame_axes = create_two_panel_figure(3.6, caption)
    baseline, perturbed = table[metric][0], table[1:]
    is_frame_level = perturbed["damage"].isin(_LINE_STYLES)
    frame_axes.sharey(modality_axes)
    for axes in modality_axes, frame_axes:
        axes.axhline(baseline, color="grey", linestyle=":", label="unperturbed")
    _draw_modality_perturbations(modality_axes, perturbed[~is_frame_level], metric, baseline)
    _draw_frame_perturbations(frame_axes, perturbed[is_frame_level], metric, baseline)
    frame_axes.set_visible(bool(is_frame_level.any()))
    (frame_axes if is_frame_level.any() else modality_axes).legend(frameon=False, fontsize=8)
    if is_share(metric):
        modality_axes.yaxis.set_major_formatter(create_percent_formatter())
    save_png(figure, path)


def _draw_modality_perturbations(
    axes: "Axes", rows: pd.DataFrame, metric: str, baseline: float
) -> None:
    rows = rows.sort_values("modality", key=lambda names: names.map(_COLORS), kind="stable")
    names, colors = rows["modality"] + "\n" + rows["damage"], rows["modality"].map(_COLORS)
    axes.scatter(names, rows[metric], c=colors, zorder=3)
    axes.vlines(names, baseline, rows[metric], colors=colors)
    axes.set(ylabel=metric, xlim=(-0.5, len(rows) - 0.5))
    axes.tick_params("x", labelsize=8)


def _draw_frame_perturbations(
    axes: "Axes", rows: pd.DataFrame, metric: str, baseline: float
) -> None:
    for (modality, perturbation), curve in rows.groupby(["modality", "damage"]):
        points = [0, *curve["rate"]], [baseline, *curve[metric]]
        axes.plot(
            *points,
            _LINE_STYLES[perturbation],
            color=_COLORS[modality],
            label=f"{modality} {perturbation}",
        )
    axes.set(xlabel="fraction of frames", xticks=[0, *rows["rate"].unique()])
    axes.xaxis.set_major_formatter("{x:.0%}")
