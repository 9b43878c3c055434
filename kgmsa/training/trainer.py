"""The training loop: epochs, validation and early stopping, on a model in memory."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgmsa.data import GraphDataset
from kgmsa.errors import ConfigError, RunError
from kgmsa.metrics import lower_is_better, metric_names, score
from kgmsa.models import Model
from kgmsa.runs.calibration import Calibration
from kgmsa.runs.class_weights import ClassWeights
from kgmsa.runs.config import TrainConfig, parse_trainer_settings
from kgmsa.runs.inference import infer
from kgmsa.runs.label_scale import LabelScale
from kgmsa.runs.run import get_weights
from kgmsa.schema import Task
from kgmsa.settings import parse_settings
from kgmsa.training.distillation import add_probe_targets
from kgmsa.training.distributed import DistributedContext
from kgmsa.training.lora import LoraAdapters
from kgmsa.training.memories import clear_memories_on_exit
from kgmsa.training.objective import LabeledSplit, use_class_weights
from kgmsa.training.step import TrainingStep
from kgmsa.utils.allocator import retain_freed_memory
from kgmsa.utils.device import DeviceConfig, preserve_random_state
from kgmsa.utils.logging import format_metrics, logger, track_progress

# Reading a loss synchronizes the GPU, so the losses of several steps are read together.
_LOSS_SYNC_INTERVAL = 20

#: Called after each epoch with its row of the history.
EpochCallback = Callable[[dict[str, float]], None]


@dataclass
class TrainerState:
    """The training loop's state, which a checkpoint stores as ``progress.json``.

    Args:
        step: The number of completed optimizer steps.
        loss_sum: The sum of the current epoch's step losses.
        seconds: The elapsed time of the current epoch.
        history: One row per completed epoch.
        best: The best epoch so far, with its validation metrics and calibration.
    """

    step: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Any] | None = None


@dataclass(frozen=True)
class TrainingResult:
    """The result of :meth:`Trainer.fit`.

    Args:
        history: One row per epoch, with ``epoch``, ``train_loss``, ``samples_per_second`` and
            ``valid_<metric>`` for each metric.
        best_epoch: The epoch whose weights the model has, starting at 1.
        validation: The validation metrics of ``best_epoch``.
        calibration: Converts the model's logits to probabilities and class indices.
        label_scale: Its ``inverse_transform`` converts regression outputs to the labels' scale.
    """

    history: list[dict[str, float]]
    best_epoch: int
    validation: dict[str, float]
    calibration: Calibration
    label_scale: LabelScale


class Callback:
    """Base class of hooks into :meth:`Trainer.fit`. Every process calls each method."""

    def on_fit_start(self, trainer: "Trainer") -> None:
        """Run before the first step, when the optimizer exists.

        Args:
            trainer: The calling trainer.
        """

    def on_step_loss(self, trainer: "Trainer", step: int, loss: float) -> None:
        """Receive a step's loss, up to 20 steps late, so that a GPU is rarely synchronized.

        Args:
            trainer: The calling trainer.
            step: The step's number, starting at 1.
            loss: The loss of its batch.
        """

    def on_step_end(self, trainer: "Trainer") -> None:
        """Run after each step; for an epoch's last step, after :meth:`on_epoch_end`.

        Args:
            trainer: The calling trainer.
        """

    def on_epoch_end(self, trainer: "Trainer", row: dict[str, float]) -> None:
        """Run after each epoch's validation.

        Args:
            trainer: The calling trainer.
            row: The epoch's row of the history.
        """

    def on_fit_end(self, trainer: "Trainer", result: TrainingResult) -> None:
        """Run when training has ended and the model has the best epoch's weights.

        Args:
            trainer: The calling trainer.
            result: The value that :meth:`Trainer.fit` returns.
        """


def get_selection_metric(config: TrainConfig, task: Task) -> str:
    """Return the name of the validation metric that selects the best epoch."""
    available_metrics = metric_names(task)
    if config.select_by not in (None, *available_metrics):
        raise ConfigError(
            f"select_by must be one of: {', '.join(available_metrics)}; got {config.select_by!r}"
        )
    if config.class_weights is None or task.is_regression:
        return config.select_by or available_metrics[0]
    # Accuracy would favor an epoch that ignores the rare classes.
    return config.select_by or ("weighted_accuracy" if task.multilabel else "uar")


class Trainer:
    """Trains a model in place, with the loop of :func:`kgmsa.train`, and writes no file.

    .. code-block:: python

        trainer = Trainer(model, store.dataset("train"), store.dataset("valid"), epochs=3)
        result = trainer.fit()
        predictions = trainer.predict(store.dataset("test"))

    Args:
        model: The model to train. Parameters with ``requires_grad=False`` stay fixed.
        train_dataset: The training graphs.
        valid_dataset: The graphs that select the best epoch and fit the calibration.
        config: A run's complete settings, instead of ``settings``.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        callbacks: Hooks into :meth:`fit`, called in order.
        dataset_task: The task of the datasets' labels, if the model classifies them by sign.
        label_scale: Standardizes regression labels; by default fitted on ``train_dataset``.
        **settings: The optimization settings of :class:`~kgmsa.runs.config.TrainConfig`, such as
            ``epochs``, ``batch_size`` and ``learning_rate``. No preset is applied.

    Raises:
        ConfigError: If a setting is invalid, or does not apply to an existing model.
        DataError: If a dataset is empty, or its labels do not fit the model's task.
    """

    # `fit` sets these.
    context: DistributedContext
    device_config: DeviceConfig
    training_step: TrainingStep

    def __init__(
        self,
        model: Model,
        train_dataset: GraphDataset,
        valid_dataset: GraphDataset,
        config: TrainConfig | None = None,
        *,
        device: str | torch.device = "auto",
        callbacks: Sequence[Callback] = (),
        dataset_task: Task | None = None,
        label_scale: LabelScale | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise ConfigError(f"model must be a kgmsa.models.Model instance, got {model!r:.60}")
        if config and settings:
            raise ConfigError(f"pass either config or settings, got config and {list(settings)}")
        self.model, self.callbacks = model, list(callbacks)
        self.config = config or parse_trainer_settings(settings)
        self._device, self._task = str(device), model.spec.task
        self.selection_metric = get_selection_metric(self.config, self._task)

        train = LabeledSplit.from_dataset(train_dataset, "train", self._task, dataset_task)
        self._valid = LabeledSplit.from_dataset(valid_dataset, "valid", self._task, dataset_task)
        self._label_scale = label_scale or LabelScale.from_labels(train.labels[:, 0], self._task)
        labels = self._label_scale.standardize(train.labels)
        self._train = self._labeled_train = LabeledSplit(train.dataset, labels)
        self._class_weights = ClassWeights.fit(
            self.config.class_weights, self._task, train.labels[:, 0]
        )
        self._steps_per_epoch = math.ceil(len(train_dataset) / self.config.batch_size)

        self.state = TrainerState()
        #: The best epoch's weights so far, in host memory.
        self.best_weights: dict[str, Tensor] = {}
        self._result: TrainingResult | None = None

    def fit(self, on_epoch: EpochCallback | None = None) -> TrainingResult:
        """Train from the model's current weights, with a new optimizer and schedule.

        The model is left on the device, in evaluation mode, with the best epoch's weights.

        Args:
            on_epoch: Called after each epoch with its row of the history. An exception that it
                raises stops training.

        Returns:
            The history, and the best epoch's validation metrics and calibration.

        Raises:
            RunError: If the loss or the predictions are not finite.
        """
        with (
            DistributedContext.initialize() as self.context,
            preserve_random_state(),
            retain_freed_memory(trim_on_exit=True),
            LoraAdapters(self.model.sequences.encoder, self.config) as self._lora,
            use_class_weights(self.model, self._class_weights),
            clear_memories_on_exit(self.model),
        ):
            self._reset_state()
            self._call_hooks("on_fit_start")
            self._timer_start = time.monotonic()
            while not self.is_done:
                self._train_epoch()
                with self.pause_timer():
                    row = self._validate()
                    self._call_hooks("on_epoch_end", row)
                    if on_epoch:
                        on_epoch(row)
                self._call_hooks("on_step_end")
            self._result = self._restore_best_epoch()
            self._call_hooks("on_fit_end", self._result)
        # Frees the optimizer's state and the gradients, which are three times the model's size.
        del self.training_step
        self.model.zero_grad()
        return self._result

    def predict(self, dataset: GraphDataset) -> np.ndarray:
        """Predict with the trained model.

        Args:
            dataset: The graphs. Their labels are not read.

        Returns:
            Each graph's class index, or its regression output on the labels' scale,
            ``[num_graphs]``; for a multilabel task, indicators ``[num_graphs, num_classes]``.
        """
        return self._get_result().calibration.predict_labels(self._compute_outputs(dataset))

    def predict_probabilities(self, dataset: GraphDataset) -> np.ndarray:
        """Predict calibrated class probabilities with the trained model.

        Args:
            dataset: The graphs. Their labels are not read.

        Returns:
            The probabilities, ``[num_graphs, num_classes]``.
        """
        if self._task.is_regression:
            raise ConfigError("a regression model has no class probabilities; use predict")
        return self._get_result().calibration.predict_probabilities(self._compute_outputs(dataset))

    @property
    def is_done(self) -> bool:
        """Whether ``epochs`` is reached, or training stops early."""
        epoch_count, best = len(self.state.history), self.state.best
        should_stop_early = best is not None and epoch_count - best["epoch"] >= self.config.patience
        return should_stop_early or epoch_count >= self.config.epochs

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Bring ``state`` up to date, and exclude the block from ``samples_per_second``.

        :meta private:
        """
        self._flush_losses()
        self.state.seconds += time.monotonic() - self._timer_start
        yield
        self._timer_start = time.monotonic()

    def copy_best_weights(self) -> None:
        """Copy the model's current weights into :attr:`best_weights`.

        :meta private:
        """
        for name, tensor in get_weights(self.model).items():
            if name not in self.best_weights:
                self.best_weights[name] = torch.empty_like(tensor, device="cpu")
            self.best_weights[name].copy_(tensor)

    def _call_hooks(self, name: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, name)(self, *arguments)

    def _reset_state(self) -> None:
        config, context = self.config, self.context
        self.state, self.best_weights, self._result = TrainerState(), {}, None
        self._pending_losses: list[Tensor] = []
        self.device_config = DeviceConfig.resolve(
            context.select_local_device(self._device), config.precision
        )
        self._train = self._labeled_train
        weight = config.probe_distillation
        # A source run may already be better than the probe.
        if weight and not (weight == "auto" and config.init_from):
            # Before a checkpoint is loaded, so that a resumed run has the same targets.
            self._train = add_probe_targets(
                self.model, self._train, weight, self._class_weights, self.device_config
            )
        step_count = self._steps_per_epoch * config.epochs
        self.training_step = TrainingStep(
            self.model, self._train, config, self.device_config, step_count, context
        )

    def _train_epoch(self) -> None:
        config, state = self.config, self.state
        epoch, completed_steps = divmod(state.step, self._steps_per_epoch)
        rng = np.random.default_rng([config.seed, epoch])
        order = rng.permutation(len(self._train.dataset))
        batch_indices = np.split(order, range(config.batch_size, len(order), config.batch_size))
        batch_indices = batch_indices[completed_steps:]
        data = self._apply_modality_dropout(rng)
        losses = self.training_step.train_on_batches(data, batch_indices)
        description = f"epoch {epoch + 1}/{config.epochs}"
        for loss in track_progress(losses, description, len(batch_indices)):
            self._pending_losses.append(loss)
            state.step += 1
            if len(self._pending_losses) >= _LOSS_SYNC_INTERVAL:
                self._flush_losses()
            if state.step % self._steps_per_epoch:
                self._call_hooks("on_step_end")

    def _apply_modality_dropout(self, rng: np.random.Generator) -> LabeledSplit:
        probability, dataset = self.config.modality_dropout, self._train.dataset
        # The first modality (text, if the model uses it) is never dropped.
        for modality in self.model.spec.modalities[1:] if probability else ():
            dataset = dataset.without(modality, rng.random(len(dataset)) < probability)
        return LabeledSplit(dataset, self._train.labels)

    def _flush_losses(self) -> None:
        local_losses = torch.stack(self._pending_losses).tolist() if self._pending_losses else []
        losses = np.sum(self.context.all_gather(local_losses), axis=0).tolist()
        self._pending_losses.clear()
        for step, loss in enumerate(losses, self.state.step - len(losses) + 1):
            self._check_finite(loss, f"the loss became {loss} at step {step}")
            self.state.loss_sum += loss
            self._call_hooks("on_step_loss", step, loss)

    def _check_finite(self, values: float | np.ndarray, message: str) -> None:
        if not np.isfinite(values).all():
            error = RunError(
                f"{message}: the weights diverged; try a lower learning_rate "
                f"(currently {self.config.learning_rate:g}) or encoder.learning_rate"
            )
            self.context.raise_on_all_ranks(error)

    def _validate(self) -> dict[str, float]:
        """Evaluate on the validation split, update the best epoch, and return the history row."""
        state, epoch = self.state, len(self.state.history) + 1
        with self.training_step.ema.use_averaged_weights():
            with self._lora.use_merged_weights():
                scores = self._gather_validation_outputs()
            self._check_finite(scores, f"predictions were not finite after epoch {epoch}")
            # Computed once, so that rounding cannot make the ranks stop at different epochs.
            metrics, calibration = self.context.run_on_main_process(lambda: self._evaluate(scores))
            if state.best is None or self._is_improvement(metrics, state.best["metrics"]):
                self.copy_best_weights()
                state.best = {
                    "epoch": epoch,
                    "metrics": metrics,
                    "calibration": asdict(calibration),
                }
        return self._record_epoch(epoch, metrics)

    def _gather_validation_outputs(self) -> np.ndarray:
        dataset, context = self._valid.dataset, self.context
        context.broadcast_buffers(self.model)  # running statistics differ by each rank's last batch
        indices = np.array_split(np.arange(len(dataset)), context.world_size)[context.rank]
        local_scores = [self._compute_outputs(dataset[indices])] if len(indices) else []
        return np.concatenate([*chain.from_iterable(context.all_gather(local_scores))])

    def _compute_outputs(self, dataset: GraphDataset) -> np.ndarray:
        return self._label_scale.inverse_transform(
            infer(self.model, dataset, self.device_config).scores
        )

    def _evaluate(self, scores: np.ndarray) -> tuple[dict[str, float], Calibration]:
        labels = self._valid.labels[:, 0]
        calibration = Calibration()
        if not self._task.is_regression:
            calibration = Calibration.fit(scores, labels, self._class_weights)
        return score(self._task, labels, calibration.predict_labels(scores)), calibration

    def _is_improvement(self, metrics: dict[str, float], best_metrics: dict[str, float]) -> bool:
        value, best_value = metrics[self.selection_metric], best_metrics[self.selection_metric]
        return value < best_value if lower_is_better(self.selection_metric) else value > best_value

    def _record_epoch(self, epoch: int, metrics: dict[str, float]) -> dict[str, float]:
        state = self.state
        loss = state.loss_sum / self._steps_per_epoch
        throughput = len(self._train.dataset) / state.seconds
        row = {"epoch": epoch, "train_loss": loss, "samples_per_second": throughput}
        state.history.append(row | {f"valid_{name}": value for name, value in metrics.items()})
        state.loss_sum = state.seconds = 0.0
        logger.info(
            f"epoch {epoch}/{self.config.epochs}: loss {loss:.4f}, {throughput:.0f} samples/s; "
            f"validation {format_metrics(metrics)}"
        )
        return state.history[-1]

    def _restore_best_epoch(self) -> TrainingResult:
        best = self.state.best
        assert best is not None
        # Not strict, since `best_weights` has each tied tensor under only one of its names.
        self.model.eval().load_state_dict(self.best_weights, strict=False)
        if self._lora.merge():
            self.best_weights.clear()
            self.copy_best_weights()
        calibration = parse_settings(Calibration, best["calibration"])
        return TrainingResult(
            self.state.history, best["epoch"], best["metrics"], calibration, self._label_scale
        )

    def _get_result(self) -> TrainingResult:
        if self._result is None:
            raise RunError("the model is not trained; call fit first")
        return self._result
