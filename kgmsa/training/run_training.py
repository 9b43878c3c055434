"""Train in a run directory: create or reopen it, lock it, and save the result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kgmsa.data import Store
from kgmsa.errors import DataError, RunError
from kgmsa.registry import get_short_name
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.locations import create_run_directory, list_runs
from kgmsa.runs.lock import lock_directory
from kgmsa.runs.run import Run
from kgmsa.runs.run_manifest import format_module_names
from kgmsa.training.checkpoints import CheckpointCallback
from kgmsa.training.distributed import DistributedContext
from kgmsa.training.history import HistoryWriter, open_tracker
from kgmsa.training.setup import TrainingComponents, create_graph_builder
from kgmsa.training.subset import select_training_subset
from kgmsa.training.trainer import Callback, EpochCallback, Trainer, TrainingResult
from kgmsa.utils.device import DeviceConfig
from kgmsa.utils.interrupts import defer_interrupts
from kgmsa.utils.io import is_missing_or_empty
from kgmsa.utils.logging import logger
from kgmsa.utils.manifest import RUN


def start_run(
    store: Store,
    config: TrainConfig,
    out: Path | None = None,
    *,
    device: str = "auto",
    on_epoch: EpochCallback | None = None,
) -> Run:
    """Create a run directory and train in it.

    Args:
        store: The training data.
        config: The complete settings, from :func:`~kgmsa.runs.configuration.resolve_config`.
        out: The directory to create; by default a new directory under ``runs/``.
        device: The device name.
        on_epoch: Called after each epoch with its row of the history.

    Returns:
        The finished run.
    """
    store = select_training_subset(store, config)
    with DistributedContext.initialize() as context:
        if out:
            context.run_on_main_process(lambda: _check_output_directory(out))
        device_config = DeviceConfig.resolve(context.select_local_device(device), config.precision)
        builder = context.run_main_process_first(lambda: create_graph_builder(store, config))
        components = context.run_main_process_first(
            lambda: TrainingComponents.prepare(store, config, builder, device_config)
        )

        def create_run() -> Run:
            name = f"{get_short_name(store.name)}-{get_short_name(config.model_name)}"
            path = out or create_run_directory(name)
            _check_output_directory(path)  # another process may have created it during setup
            return Run.create(
                path,
                config,
                store,
                builder,
                components.model,
                components.ancestors,
                components.module_names_by_status,
            )

        run = context.run_on_main_process(create_run)
        with _lock_on_main_process(run.path, context):
            _log_start(run, device_config, context)
            return _fit_run(run, store, components, device, context, on_epoch)


def resume_run(
    run: Run,
    config: TrainConfig,
    store: Store | None = None,
    *,
    device: str = "auto",
    on_epoch: EpochCallback | None = None,
) -> Run:
    """Continue ``run`` from its latest checkpoint. A finished run is returned unchanged.

    Args:
        run: The run to continue.
        config: Its settings, from :func:`~kgmsa.runs.configuration.resolve_resume_config`.
        store: Its training data; by default the store at the path that the run has recorded.
        device: The device name.
        on_epoch: Called after each epoch with its row of the history.

    Returns:
        The finished run.
    """
    if store and not run.was_trained_on(store := run.apply_fold(store)):
        raise DataError(
            f"cannot resume {run.path}: data={store.path} differs from its training data"
        )
    with DistributedContext.initialize() as context, _lock_on_main_process(run.path, context):
        # Another process may have finished the run before the lock was acquired.
        if (run := Run(run.path)).is_finished:
            _log_already_finished(run)
            return run
        store = store or run.open_training_store()
        run.update_for_resume(config, store)
        device_config = DeviceConfig.resolve(context.select_local_device(device), config.precision)
        components = context.run_main_process_first(
            lambda: TrainingComponents.prepare(store, config, run.builder, device_config, run)
        )
        _log_start(run, device_config, context)
        return _fit_run(run, store, components, device, context, on_epoch)


def _check_output_directory(out: Path) -> None:
    if not is_missing_or_empty(out):
        hint = "continue it with resume=True (--resume), or " if RUN.exists_in(out) else ""
        raise RunError(f"output directory {out} already exists; {hint}use a different out")


def _log_start(run: Run, device_config: DeviceConfig, context: DistributedContext) -> None:
    processes = f", in {context.world_size} processes" if context.world_size > 1 else ""
    config = run.config
    logger.info(
        f"training {config.model_name} on {'+'.join(config.modalities)}, seed {config.seed}, "
        f"on {device_config}{processes}, into {run.path}"
    )
    if initialization := run.manifest.initialization:
        for status, names in initialization.modules.items():
            logger.info(f"init_from={config.init_from}, {status}: {format_module_names(names)}")


def _is_resumable(path: Path) -> bool:
    try:
        return not Run(path).is_finished
    except RunError:  # another run's corrupt manifest must not fail this command
        return False


def _log_already_finished(run: Run) -> None:
    unfinished_runs = ", ".join(map(str, filter(_is_resumable, list_runs())))
    logger.info(
        f"{run.path} has already finished"
        + (unfinished_runs and f"; unfinished runs: {unfinished_runs}")
    )


@contextmanager
def _lock_on_main_process(directory: Path, context: DistributedContext) -> Iterator[None]:
    with ExitStack() as stack:
        context.run_on_main_process(lambda: stack.enter_context(lock_directory(directory)))
        yield


class _RunFinalizer(Callback):
    """Saves the result in the run directory, and then deletes the checkpoints."""

    def __init__(self, run: Run, checkpoints: CheckpointCallback) -> None:
        self._run, self._checkpoints = run, checkpoints

    def on_fit_end(self, trainer: Trainer, result: TrainingResult) -> None:
        def finish_run() -> None:
            self._run.finish(
                trainer.best_weights, result.best_epoch, result.validation, result.calibration
            )
            self._checkpoints.clear()

        trainer.context.run_on_main_process(finish_run)


def _fit_run(
    run: Run,
    store: Store,
    components: TrainingComponents,
    device: str,
    context: DistributedContext,
    on_epoch: EpochCallback | None,
) -> Run:
    tracker_name = run.config.tracker if context.is_main_process else None
    with defer_interrupts() as stop_requested, open_tracker(tracker_name, run.path) as tracker:
        checkpoints = CheckpointCallback(run, stop_requested)
        Trainer(
            components.model,
            components.train.dataset,
            components.valid.dataset,
            run.config,
            device=device,
            callbacks=[
                checkpoints,
                tracker,
                HistoryWriter(run.path),
                _RunFinalizer(run, checkpoints),
            ],
            dataset_task=store.task,
            label_scale=run.label_scale,
        ).fit(on_epoch)
    return run if context.is_main_process else Run(run.path)
