"""Gradient clipping and the optimizer's step as a CUDA graph."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from kgmsa.training.cuda_graph.capture import Capture, copy_from_host
from kgmsa.training.cuda_graph.self_check import StepTensors, check_results
from kgmsa.training.optimizer import apply_gradients

_TOLERANCE = 1e-3


class UpdateGraph:
    """Replays :func:`apply_gradients` with the optimizer's current learning rates.

    The constructor checks the replay, which overwrites the parameters and their gradients.

    Args:
        optimizer: A fused AdamW without state, whose parameters have static gradients.
        max_grad_norm: Gradients are clipped to this norm; 0 disables clipping.
        capture: Captures the update.
        device: The parameters' device.
    """

    def __init__(
        self, optimizer: Optimizer, max_grad_norm: float, capture: Capture, device: torch.device
    ) -> None:
        self._optimizer = optimizer
        self._learning_rates = torch.zeros(len(optimizer.param_groups), device=device)
        expected = _measure_updates(optimizer, partial(apply_gradients, optimizer, max_grad_norm))
        self._replay = capture(
            partial(_update_with_learning_rates, optimizer, max_grad_norm, self._learning_rates)
        )
        _reset_state(optimizer)
        actual = _measure_updates(optimizer, self)
        check_results(
            actual, expected, _TOLERANCE, "the replayed update differs from the eager one"
        )
        optimizer.register_load_state_dict_post_hook(partial(_rebind_state, dict(optimizer.state)))

    def __call__(self) -> None:
        """Replay the optimizer update with the current learning rates."""
        learning_rates = [group["lr"] for group in self._optimizer.param_groups]
        copy_from_host(self._learning_rates, torch.tensor(learning_rates))
        self._replay()


def _update_with_learning_rates(
    optimizer: Optimizer, max_grad_norm: float, learning_rates: Tensor
) -> None:
    # Tensor learning rates are set temporarily, so that checkpoints and the scheduler keep floats.
    groups = optimizer.param_groups
    is_capturing = learning_rates.is_cuda and torch.cuda.is_current_stream_capturing()
    optimizer.param_groups = [
        group | {"lr": rate, "capturable": is_capturing}
        for group, rate in zip(groups, learning_rates, strict=True)
    ]
    try:
        apply_gradients(optimizer, max_grad_norm)
    finally:
        optimizer.param_groups = groups


def _measure_updates(optimizer: Optimizer, update: Callable[[], None]) -> StepTensors:
    """Return each parameter's mean value and mean first moment after two updates from zero."""
    groups = optimizer.param_groups
    gradients = {p: p.grad for group in groups for p in group["params"] if p.grad is not None}
    for parameter in gradients:
        parameter.detach().zero_()
    for value in 1.0, -0.5:
        for gradient in gradients.values():
            gradient.fill_(value)
        update()
    values = torch.stack([p.detach().mean() for p in gradients])
    moments = torch.stack([optimizer.state[p]["exp_avg"].mean() for p in gradients])
    _reset_state(optimizer)
    return {"vector of parameter means": {"": values}, "vector of moment means": {"": moments}}


def _reset_state(optimizer: Optimizer) -> None:
    """Zero the state in place, which equals the state that AdamW creates in its first step."""
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()


def _rebind_state(captured: Mapping[Tensor, dict[str, Tensor]], optimizer: Optimizer) -> None:
    """Move a loaded state into the tensors whose addresses the graph has captured."""
    for parameter, state in captured.items():
        for key, tensor in optimizer.state[parameter].items():
            state[key].copy_(tensor)
        optimizer.state[parameter] = state
