"""Activation checkpointing, which saves memory at the cost of a second forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from kgmsa.nn import ModalityGuidedFusion, TransformerLayer
from kgmsa.nn.backends import is_reference_backend, use_reference_backend

_BLOCK_TYPES = GradientCheckpointingLayer, TransformerLayer, ModalityGuidedFusion


def enable_activation_checkpointing(module: nn.Module) -> None:
    """Make each block save only its input and recompute its activations in the backward pass."""
    for child in module.children():
        if isinstance(child, _BLOCK_TYPES):
            child.forward = partial(_run_checkpointed, child.forward)  # type: ignore[method-assign]
        else:
            enable_activation_checkpointing(child)


def _run_checkpointed(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    # The recomputation must take the same backend, but may run in another thread or context.
    forward = use_reference_backend(is_reference_backend())(forward)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
