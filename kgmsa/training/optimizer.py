"""The weight update: AdamW, its schedule, gradient clipping and weight averaging."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kgmsa.models import Model
from kgmsa.nn.backends.fused_clipping import step_with_clipping
from kgmsa.runs.config import TrainConfig

_SMALL_ENCODER_WIDTH = 384
#: The ratio of a LoRA adapter's learning rate to that of full fine-tuning.
LORA_LR_FACTOR = 10
# An EMA update reads every weight, and consecutive steps differ little, so it runs at intervals.
_UPDATES_PER_TIME_CONSTANT, _MAX_UPDATE_INTERVAL = 8, 16
_ENCODER_PREFIX = "sequences.encoder."


def build_optimizer(model: Model, config: TrainConfig) -> torch.optim.AdamW:
    """Group the trainable parameters by learning rate; apply weight decay only to matrices."""
    lr_by_prefix = model.learning_rates()
    if encoder := model.sequences.encoder:
        default_lr = 1e-4 if encoder.width <= _SMALL_ENCODER_WIDTH else 3e-5
        default_lr *= LORA_LR_FACTOR if config.encoder.lora_rank else 1
        top_layer_lr = config.encoder.learning_rate or default_lr
        depths = encoder.depths().items() if config.encoder.layer_decay < 1 else ()
        layer_lrs = {
            name: top_layer_lr * config.encoder.layer_decay**depth for name, depth in depths
        }
        encoder_lrs = layer_lrs | {"": top_layer_lr}
        # The first matching prefix applies, so the model's rates within the encoder come first.
        lr_by_prefix = (
            {name: rate for name, rate in lr_by_prefix.items() if name.startswith(_ENCODER_PREFIX)}
            | {_ENCODER_PREFIX + name: rate for name, rate in encoder_lrs.items()}
            | lr_by_prefix
        )
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            matching_lrs = (
                rate for prefix, rate in lr_by_prefix.items() if name.startswith(prefix)
            )
            decay = config.weight_decay if parameter.dim() > 1 else 0.0
            groups[next(matching_lrs, config.learning_rate), decay].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": group, "lr": lr, "weight_decay": decay}
            for (lr, decay), group in groups.items()
        ],
        fused=True,
    )


def build_scheduler(
    optimizer: torch.optim.Optimizer, total_steps: int, warmup_ratio: float
) -> LambdaLR:
    """Return a linear warmup over ``warmup_ratio * total_steps`` steps, then a linear decay."""
    # Unlike transformers' linear schedule, the first step has a nonzero learning rate.
    warmup_steps = max(round(warmup_ratio * total_steps), 1)
    return LambdaLR(
        optimizer,
        lambda step: min(
            (step + 1) / warmup_steps, (total_steps - step) / max(total_steps - warmup_steps, 1)
        ),
    )


def apply_gradients(optimizer: torch.optim.Optimizer, max_grad_norm: float) -> None:
    """Update the parameters, with the gradients clipped to ``max_grad_norm`` unless that is 0."""
    if max_grad_norm:
        step_with_clipping(optimizer, max_grad_norm)
    else:
        optimizer.step()


class ExponentialMovingAverage:
    """Maintains an EMA of the trainable weights, starting from their first update.

    Unlike ``AveragedModel``, it copies neither the modules nor the frozen weights.

    Args:
        model: The model whose weights are averaged.
        time_constant: The EMA's time constant in steps, over which it decays by 1/e. 0 disables it.
    """

    def __init__(self, model: nn.Module, time_constant: float) -> None:
        self._weights: list[Tensor] = [
            p for p in model.parameters() if p.requires_grad and time_constant
        ]
        self._averages = [weight.detach().clone() for weight in self._weights]
        self._interval = min(
            max(round(time_constant / _UPDATES_PER_TIME_CONSTANT), 1), _MAX_UPDATE_INTERVAL
        )
        self._decay = math.exp(-self._interval / time_constant) if time_constant else 0.0

    @torch.no_grad()
    def update(self, step_count: int) -> None:
        """Add the current weights to the average if ``step_count`` is an update step."""
        update_count, remainder = divmod(step_count, self._interval)
        if self._weights and not remainder:
            # As in Adam, bias correction excludes the initial weights from the average.
            lerp_weight = (1 - self._decay) / (1 - self._decay**update_count)
            get_ema_multi_avg_fn(1 - lerp_weight)(self._averages, self._weights, update_count)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Swap the averaged weights into the model for the duration of the context."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def _swap_weights(self) -> None:
        for weight, average in zip(self._weights, self._averages, strict=True):
            weight.data, average.data = average.data, weight.data

    def state_dict(self) -> dict[str, Any]:
        """Return the averaged weights."""
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the averaged weights from ``state``."""
        for average, saved in zip(self._averages, state["averages"], strict=True):
            average.copy_(saved)
