"""The configuration of a training run."""

from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kgmsa.errors import ConfigError
from kgmsa.models import Model
from kgmsa.registry import MODELS
from kgmsa.runs.class_weights import ClassWeightsSetting
from kgmsa.schema import CONTEXT, MODALITIES, TARGET, TEXT
from kgmsa.settings import (
    CommaSeparated,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Seed,
    flatten_settings,
    merge_settings,
    parse_settings,
    settings,
)

_LORA_OPTIONS = "lora_alpha", "lora_dropout", "lora_targets"
#: The settings that the training loop applies. The others build the model, the data or the run.
_TRAINER_KEYS = (
    "epochs",
    "batch_size",
    "micro_batch_size",
    "activation_checkpointing",
    "learning_rate",
    "encoder.learning_rate",
    "encoder.layer_decay",
    "encoder.lora_rank",
    *(f"encoder.{name}" for name in _LORA_OPTIONS),
    "warmup",
    "weight_decay",
    "max_grad_norm",
    "modality_dropout",
    "probe_distillation",
    "weight_averaging",
    "patience",
    "select_by",
    "class_weights",
    "seed",
    "precision",
    "compile",
)


def _parse_modalities(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    selected = (
        {str(name).strip().lower() for name in names} if isinstance(names, list | tuple) else {}
    )
    if not selected or not set(selected) <= set(MODALITIES):
        raise ValueError(f"modalities must be a subset of {','.join(MODALITIES)}, got {value!r}")
    return tuple(name for name in MODALITIES if name in selected)


def _parse_transforms(value: Any) -> list[dict[str, Any]]:
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    items = items if isinstance(items, list | tuple) else [items]
    entries = [item if isinstance(item, dict) else {"name": item} for item in items]
    if not all(isinstance(entry.get("name"), str) for entry in entries):
        raise ValueError(f"transforms must be names or mappings with a 'name' key, got {value!r}")
    return entries


def _resolve_path(value: Any) -> Any:
    return str(Path(value).resolve()) if value and isinstance(value, str | Path) else value


@settings
class EncoderConfig:
    """The text encoder's settings.

    Args:
        name: A Hugging Face model name or a directory; by default the one passed to ``preprocess``.
        freeze: Do not train the encoder; compute its output once and cache it in the store.
        learning_rate: By default 1e-4 for a hidden size of up to 384, otherwise 3e-5; with LoRA,
            ten times that.
        layer_decay: The ratio of each layer's learning rate to that of the layer above it.
        lora_rank: Train LoRA adapters of this rank instead of the encoder's weights, and merge
            them when training ends. Requires the ``lora`` extra.
        lora_alpha: The adapters' output is scaled by ``lora_alpha / lora_rank``; by default 32.
        lora_dropout: The dropout probability of the adapters' input; by default 0.
        lora_targets: Adapt only the linear layers whose names end with one of these, such as
            ``query,value``; by default all.
    """

    name: str
    freeze: bool = False
    learning_rate: Positive | None = None
    layer_decay: Fraction = 1.0
    lora_rank: Annotated[int, Field(gt=0, le=1024)] | None = None
    lora_alpha: Positive | None = None
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    lora_targets: Annotated[tuple[str, ...], CommaSeparated, Field(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.lora_rank and self.freeze:
            raise ValueError(
                f"encoder.lora_rank={self.lora_rank} trains adapters in the encoder, but "
                "encoder.freeze=true caches its output; set only one of them"
            )
        for name in () if self.lora_rank else _LORA_OPTIONS:
            if getattr(self, name) is not None:
                raise ValueError(f"encoder.{name} requires encoder.lora_rank, such as 8")


@settings
class EdgesConfig:
    """The settings of the attention edges.

    Args:
        explicit: Materialize the edges with :class:`~kgmsa.data.CrossModalEdges` and use message
            passing, which is slower than the fused kernel and gives the same result.
        window: Keep only edges whose nodes are less than this fraction of the clip apart.
            Implies ``explicit``.
    """

    explicit: bool = False
    window: Fraction | None = None


@settings
class TrainConfig:
    """A run's settings. The model's preset for the corpus overrides these defaults.

    Args:
        model: The model's ``name`` and its model-specific settings.
        encoder: The text encoder's settings.
        init_from: A finished run to fine-tune. Its ``model``, ``encoder.name``, ``edges`` and
            ``transforms`` become the defaults, and its weights are loaded where they apply.
        modalities: By default, all that the store has and the model supports.
        task: ``classification`` maps regression labels to negative, neutral and positive by sign.
        train_fraction: Train on this fraction of the training split, and fit all statistics on it
            alone. The subset is drawn by ``seed``, stratified by class, and contains the subset of
            every smaller fraction. By default, the whole split.
        epochs: The maximum number of epochs.
        batch_size: The number of samples per optimizer step, summed over all processes.
        micro_batch_size: The maximum number of samples per forward pass in one process. Larger
            batches use gradient accumulation.
        activation_checkpointing: Save memory by recomputing each block in the backward pass.
        learning_rate: The peak learning rate of all parameters except the encoder's. It warms up,
            then decays linearly.
        warmup: The fraction of steps used for learning rate warmup.
        weight_decay: AdamW's weight decay, applied to weight matrices only.
        max_grad_norm: Gradients are clipped to this norm; 0 disables clipping.
        modality_dropout: The probability of dropping a sample's audio, and independently its
            vision, in an epoch. A run's first modality is never dropped.
        probe_distillation: The fraction of each training target that is the leave-one-out
            prediction of a linear probe on the frozen features, instead of the label. ``auto`` is
            0.7 for a small classification corpus in which text is the weaker input, otherwise 0.
        weight_averaging: Validate and save an exponential moving average of the weights, whose time
            constant is this fraction of all steps; 0 disables it.
        patience: Stop early after this many epochs without an improvement in ``select_by``.
        select_by: The validation metric that selects the best epoch; by default the task's first
            metric, and with ``class_weights`` uar or, for multilabel tasks, weighted_accuracy.
        class_weights: ``balanced`` weights each class's loss by the inverse of its training
            frequency. A list in class order, or a mapping from class names, sets the weights.
        seed: The seed of weight initialization, batch order, dropout and ``train_fraction``.
        precision: ``auto`` is bf16 if the device supports it, otherwise fp32.
        compile: Unless ``false``, steps on a GPU replay a CUDA graph that has passed a self-check.
            Without a graph, ``true`` compiles the layers that support it, and ``auto`` does so
            in runs of 500 steps or more. ``cuda-graph`` also logs why a CPU has no graph.
        edges: The settings of the attention edges.
        transforms: PyG transforms applied to each graph, in training and inference. Each is a name,
            or a mapping of ``name`` and arguments.
        checkpoint_minutes: The interval between checkpoints, in minutes.
        use_context: Whether to read each sample's context; by default, only if a training sample
            has one.
        use_target: Whether to read each sample's target; by default, only if a training sample
            has one.
        shuffle_lexicon: Permute the lexicon's values among its concepts by ``seed``, as a control.
        polarity_scale: If set, add each word's signed lexicon value times this factor, such as 4,
            to its state in MMKT's knowledge layer. A negator such as "not" reverses the sign.
        tracker: Log losses and validation metrics to ``tensorboard``, or to another tracker that
            Accelerate supports.
        allow_informative_absence: Train even if the presence of a modality predicts the label.
    """

    model: dict[str, Any]
    encoder: EncoderConfig
    modalities: Annotated[tuple[str, ...], BeforeValidator(_parse_modalities)] = MODALITIES
    task: Literal["auto", "classification"] = "auto"
    epochs: Count = 5
    batch_size: Count = 32
    micro_batch_size: Count | None = None
    activation_checkpointing: bool = False
    learning_rate: Positive = 1e-3
    warmup: Fraction = 0.1
    weight_decay: NonNegative = 0.01
    max_grad_norm: NonNegative = 1.0
    modality_dropout: Fraction = 0.0
    probe_distillation: Fraction | Literal["auto"] | None = None
    weight_averaging: Fraction = 0.0
    patience: Count = 4
    select_by: str | None = None
    class_weights: ClassWeightsSetting = None
    seed: Seed = 0
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: bool | Literal["auto", "cuda-graph"] = "auto"
    edges: EdgesConfig = field(default_factory=EdgesConfig)
    transforms: Annotated[tuple[dict[str, Any], ...], BeforeValidator(_parse_transforms)] = ()
    use_context: bool | None = None
    use_target: bool | None = None
    shuffle_lexicon: bool = False
    checkpoint_minutes: NonNegative = 5.0
    tracker: str | None = None
    allow_informative_absence: bool = False
    init_from: Annotated[str | None, BeforeValidator(_resolve_path)] = None
    train_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    polarity_scale: Annotated[float, Field(gt=0, le=1000)] | None = None

    @property
    def model_name(self) -> str:
        """The name under which the model is registered."""
        return self.model["name"]

    @property
    def model_class(self) -> type[Model]:
        """The model's class, imported on first use."""
        return MODELS.get_subclass(self.model_name, Model)

    def select_segments(self, available: tuple[str, ...]) -> tuple[str, ...]:
        """Return the ``available`` segments that ``use_target`` and ``use_context`` enable."""
        is_enabled = {TARGET: self.use_target, CONTEXT: self.use_context}
        available = available if TEXT in self.modalities else ()
        for name in is_enabled:
            if is_enabled[name] and name not in available:
                raise ConfigError(
                    f"use_{name}=true requires text, and a training sample with a {name}"
                )
        return tuple(name for name in available if is_enabled[name] is not False)

    def parse_model_settings(self) -> Any:
        """Parse the model-specific settings into the model's ``Config`` dataclass."""
        values = {key: value for key, value in self.model.items() if key != "name"}
        return parse_settings(self.model_class.Config, values, prefix="model.")


def parse_trainer_settings(values: Mapping[str, Any]) -> TrainConfig:
    """Parse the settings for training an existing model; reject those that would be ignored."""
    for key, _ in flatten_settings(values):
        if key not in _TRAINER_KEYS and not key.startswith("class_weights."):
            raise ConfigError(
                f"Trainer has no setting {key!r}; valid keys: {', '.join(_TRAINER_KEYS)}"
            )
    return parse_settings(
        TrainConfig, merge_settings({"model.name": "", "encoder.name": ""}, values)
    )
