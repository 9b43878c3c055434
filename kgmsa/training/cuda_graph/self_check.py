"""Run a training step eagerly and as a CUDA graph from the same state, and compare the results."""

import math
from collections.abc import Callable, Mapping
from typing import Self

import torch
from accelerate.utils import set_seed
from torch import Tensor
from torch_geometric.data import HeteroData

from kgmsa.models import Model
from kgmsa.training.cuda_graph.state import (
    copy_model_with_shared_tensors,
    diff_host_state,
    get_buffers,
    get_host_state,
)
from kgmsa.training.objective import Objective
from kgmsa.utils.device import DeviceConfig, restrict_attention_kernels

# A tensor whose exact value is zero, such as a key bias's gradient, holds only rounding error.
# Errors are therefore relative to at least this fraction of the norm of its whole group.
_MIN_NORM_FRACTION = 3e-3

#: Tensors by group ("loss", "gradient", ...) and then by name.
StepTensors = Mapping[str, Mapping[str, Tensor]]


class SelfCheckError(Exception):
    """Raised if a training step cannot be replayed. The message names the failed condition."""


def check_results(
    actual: StepTensors, expected: StepTensors, tolerance: float, condition: str
) -> float:
    """Return the largest relative error of any tensor. A missing tensor counts as zeros.

    Raises:
        SelfCheckError: If a value is not finite, or an error exceeds ``tolerance``.
    """
    errors = {"": 0.0}
    for group, tensors in expected.items():
        names, norm_pairs = list({**tensors, **actual[group]}), list[Tensor]()
        for name in names:
            value, reference = actual[group].get(name), tensors.get(name)
            reference = torch.zeros_like(actual[group][name]) if reference is None else reference
            difference = reference if value is None else value.float() - reference.float()
            norm_pairs += difference.float().norm(), reference.float().norm()
        norms = torch.stack(norm_pairs).view(-1, 2).tolist() if norm_pairs else []
        min_norm = _MIN_NORM_FRACTION * math.hypot(*(norm for _, norm in norms))
        for name, (distance, norm) in zip(names, norms, strict=True):
            description = f"the {group} of {name}" if name else f"the {group}"
            if not math.isfinite(distance + norm):
                raise SelfCheckError(f"{condition}: {description} is not finite")
            errors[description] = distance / max(norm, min_norm, 1e-30)
    description, error = max(errors.items(), key=lambda item: item[1])
    if error > tolerance:
        raise SelfCheckError(
            f"{condition}: {description} has relative error {error:.3g} > {tolerance:g}"
        )
    return error


class SelfCheck:
    """Runs each pass from the same weights and seed, and so with the same dropout masks.

    As a context manager, it restores the model's parameters and buffers on exit.
    """

    def __init__(self, model: Model) -> None:
        #: A copy that shares only the model's tensors, so a pass cannot set the model's attributes.
        self.objective = copy_model_with_shared_tensors(Objective(model))
        self.modalities = model.spec.modalities
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._buffers = get_buffers(model)
        tensors = *model.parameters(), *self._buffers.values()
        # An expanded tensor, which has a stride of 0, cannot be written to.
        self._snapshots = [
            (x, x.data, x.data.clone()) for x in tensors if 0 not in x.squeeze().stride()
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_state()
        self._snapshots.clear()

    def run_eagerly(
        self,
        batch: HeteroData,
        labels: Tensor,
        device_config: DeviceConfig,
        forbid_host_state: bool = False,
    ) -> StepTensors:
        """Return the results of an eager forward and backward pass on one stream.

        Raises:
            SelfCheckError: With ``forbid_host_state``, if the pass changes state on the host.
        """
        self._restore_state()
        initial_host_state = (
            get_host_state(self.objective, device_config.device) if forbid_host_state else None
        )
        with device_config.autocast():
            loss = self.objective(batch, labels.to(device_config.device))
        parameters = list(self.parameters.values())
        with restrict_attention_kernels():
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        if initial_host_state:
            for name in diff_host_state(
                initial_host_state, get_host_state(self.objective, device_config.device)
            ):
                raise SelfCheckError(f"each step changes {name}, which a replay would not do")
        return self._collect_results(loss.detach(), dict(zip(parameters, gradients, strict=True)))

    def run_replay(
        self, replay: Callable[[], Tensor], gradients: Mapping[Tensor, Tensor]
    ) -> StepTensors:
        """Return the results of ``replay``, which returns the loss and overwrites ``gradients``."""
        self._restore_state()
        for gradient in gradients.values():
            gradient.fill_(torch.nan)  # so that a gradient that is not written fails the check
        return self._collect_results(replay(), gradients)

    def _restore_state(self) -> None:
        set_seed(0)
        for tensor, data, snapshot in self._snapshots:
            tensor.data = data.copy_(snapshot)  # a layer may have assigned to ``data``

    def _collect_results(
        self, loss: Tensor, gradients: Mapping[Tensor, Tensor | None]
    ) -> StepTensors:
        named_gradients = {
            name: gradients.get(parameter) for name, parameter in self.parameters.items()
        }
        results = {
            "loss": {"": loss},
            "gradient": {name: x for name, x in named_gradients.items() if x is not None},
        }
        for name, buffer in self._buffers.items():  # a mask may hold infinities
            results[f"buffer {name}"] = {"": buffer.detach().float().nan_to_num(0, 0, 0)}
        return results
