"""Helpers for the PNG plots."""

import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kgmsa.utils.io import write_atomically

_CAPTION_CHARACTERS_PER_INCH = 14


def create_two_panel_figure(height: float, caption: str) -> tuple[Figure, Axes, Axes]:
    """Return a figure with ``caption`` as its title, and its left and right axes."""
    figure = Figure(figsize=(9, height), layout="constrained")
    wrapped_caption = textwrap.fill(
        caption, int(figure.get_figwidth() * _CAPTION_CHARACTERS_PER_INCH)
    )
    figure.suptitle(wrapped_caption, x=0.01, ha="left", fontsize=9, parse_math=False)
    left, right = figure.subplots(1, 2)
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, left, right


def create_percent_formatter() -> PercentFormatter:
    """Return a tick formatter that displays fractions as percentages."""
    return PercentFormatter(1, decimals=1)


def save_png(figure: Figure, path: Path) -> None:
    """Write a figure atomically."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=150)
