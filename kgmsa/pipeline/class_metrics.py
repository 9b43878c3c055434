"""Report the per-class metrics of an evaluation."""

import numpy as np
import pandas as pd

from kgmsa.datasets.raw_files import format_list
from kgmsa.metrics import compute_per_class_metrics
from kgmsa.runs.run import Run
from kgmsa.utils.logging import logger
from kgmsa.utils.notebook import render_table


def report_per_class_metrics(
    run: Run, labels: np.ndarray, predictions: np.ndarray
) -> pd.DataFrame | None:
    """Return the per-class metrics, if any; warn about absent and never predicted classes."""
    if run.task.is_regression:
        return None
    table = compute_per_class_metrics(run.task, labels, predictions)
    if absent := [*map(repr, table.index[table["support"] == 0])]:
        logger.warning(
            f"no evaluated sample has the class {format_list(absent)}, which macro_f1 counts as 0"
        )
    if never_predicted := [*map(repr, table.index[table["predicted"] == 0])]:
        hint = "; if it is rare, train with class_weights=balanced"
        logger.warning(
            f"the model never predicted the class {format_list(never_predicted)}"
            + (hint if run.config.class_weights is None else "")
        )
    return table


def format_class_metrics(table: pd.DataFrame | None) -> str:
    """Return the table as text that starts with an empty line, or ``""`` for ``None``."""
    if table is None:
        return ""
    return "\n\n" + table.rename_axis(None).to_string(float_format="{:.4f}".format)


def render_class_metrics(table: pd.DataFrame | None) -> str:
    """Return the table as HTML, or ``""`` for ``None``."""
    return "" if table is None else render_table(table.reset_index())
