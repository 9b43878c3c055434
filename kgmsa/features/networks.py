"""Helpers shared by the image and speech models."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kgmsa.features.hashing import hash_weights
from kgmsa.features.pretrained import wrap_huggingface_errors


@contextmanager
def use_float32_inference() -> Iterator[None]:
    """Run inference in full float32, so that features are reproducible across machines."""
    # cuDNN would otherwise round its inputs to TensorFloat-32.
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def compute_network_hash(network: torch.nn.Module, processor: Any) -> str:
    """Hash the weights of ``network`` and the settings of ``processor``, but not their path."""
    # The pooler is unused, and randomly initialized if the checkpoint has none.
    weights = (
        tensor for name, tensor in network.state_dict().items() if not name.startswith("pooler.")
    )
    return hash_weights(weights, prefix=processor.to_json_string())


def save_network(directory: Path, network: Any, processor: Any) -> None:
    """Write ``network`` and ``processor`` to ``directory``, so that inference needs no download."""
    with wrap_huggingface_errors(directory):
        processor.save_pretrained(directory)
        network.to(memory_format=torch.contiguous_format).save_pretrained(directory)
