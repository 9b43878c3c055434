"""Callbacks that record losses and metrics: in a CSV file and a plot, or in a tracker."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kgmsa.errors import ConfigError
from kgmsa.training.trainer import Callback, Trainer, TrainingResult
from kgmsa.utils.extras import create_missing_package_error
from kgmsa.utils.io import write_text
from kgmsa.utils.plotting import save_png
from kgmsa.utils.tables import format_csv

HISTORY_FILENAME, _CURVES_FILENAME = "history.csv", "curves.png"
# Plotting the history can take as long as an epoch on a GPU.
_MIN_SECONDS_BETWEEN_PLOTS = 30


class HistoryWriter(Callback):
    """Writes ``history.csv`` and ``curves.png`` into ``directory``."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._last_plot_time = directory, time.monotonic()

    def on_epoch_end(self, trainer: Trainer, row: dict[str, float]) -> None:
        """Write ``history.csv``, and ``curves.png`` unless it was written recently."""
        trainer.context.run_on_main_process(lambda: self._write_history(trainer))

    def on_fit_end(self, trainer: Trainer, result: TrainingResult) -> None:
        """Write the final plot."""
        trainer.context.run_on_main_process(lambda: self._plot_history(trainer))

    def _write_history(self, trainer: Trainer) -> None:
        write_text(
            self._directory / HISTORY_FILENAME, format_csv(pd.DataFrame(trainer.state.history))
        )
        if time.monotonic() - self._last_plot_time >= _MIN_SECONDS_BETWEEN_PLOTS:
            self._plot_history(trainer)

    def _plot_history(self, trainer: Trainer) -> None:
        state, metric = trainer.state, trainer.selection_metric
        assert state.best is not None
        history = pd.DataFrame(state.history)
        figure = Figure(figsize=(8, 3), layout="constrained")
        titles = {"train_loss": "Training loss", f"valid_{metric}": f"Validation {metric}"}
        for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            axes.plot(history["epoch"], history[column], marker="o")
            axes.axvline(state.best["epoch"], color="grey", linestyle=":", label="best epoch")
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(frameon=False)
        save_png(figure, self._directory / _CURVES_FILENAME)
        self._last_plot_time = time.monotonic()


class _TrackerCallback(Callback):
    def __init__(self, tracker: GeneralTracker) -> None:
        self._tracker = tracker

    def on_step_loss(self, trainer: Trainer, step: int, loss: float) -> None:
        self._tracker.log({"step_loss": loss}, step=step)

    def on_epoch_end(self, trainer: Trainer, row: dict[str, float]) -> None:
        self._tracker.log(dict(row), step=trainer.state.step)


def check_tracker(name: str | None) -> None:
    """Raise ``ConfigError`` if the tracker ``name`` is unknown or not installed."""
    if name is None or name in map(str, get_available_trackers()):
        return
    if name in LOGGER_TYPE_TO_CLASS:
        raise create_missing_package_error(f"tracker={name!r}", name, requirement=name)
    raise ConfigError(f"unknown tracker {name!r}; choose from: {', '.join(LOGGER_TYPE_TO_CLASS)}")


@contextmanager
def open_tracker(name: str | None, run_directory: Path) -> Iterator[Callback]:
    """Yield a callback that logs to Accelerate's tracker ``name``, in the run's ``logs/``."""
    if name is None:
        yield Callback()
        return
    tracker_class = LOGGER_TYPE_TO_CLASS[name]
    directory_arguments = (
        [run_directory / "logs"] if tracker_class.requires_logging_directory else []
    )
    tracker = tracker_class(run_directory.resolve().name, *directory_arguments)
    tracker.start()
    try:
        yield _TrackerCallback(tracker)
    finally:
        tracker.finish()
