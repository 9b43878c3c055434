"""The compute roofline: the throughput if only a model's unpadded matmuls took time."""

import time

import numpy as np
import torch
from torch import nn

from kgmsa.models.wiring import to_device
from kgmsa.nn import Attention, KANLinear


def measure_flops_per_second(device_config):
    """Return the peak FLOP/s of a large matrix multiplication at the configured precision."""
    size = 2048 if device_config.device.type == "cpu" else 8192
    dtype = torch.bfloat16 if device_config.precision == "bf16" else torch.float32
    x, seconds = torch.randn(size, size, device=device_config.device).to(dtype), []
    for _ in range(30):
        start = time.perf_counter()
        (x @ x.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def count_forward_flops(model, dataset):
    """Return the mean FLOPs per sample: the encoder's by formula, other layers' by hooks."""
    encoder, lengths = model.sequences.encoder, dataset.sizes("token")
    weight_count = sum(m.weight.numel() for m in encoder.modules() if isinstance(m, nn.Linear))
    attention = 2 * encoder.width * encoder.transformer.config.num_hidden_layers
    multiply_adds = [weight_count * lengths.sum(), attention * (lengths**2).sum()]

    def record_layer(layer, inputs, output):
        multiply_adds.append(_count_multiply_adds(layer, inputs))

    hooks = [layer.register_forward_hook(record_layer) for layer in model.modules()]
    with torch.no_grad():
        for indices in np.array_split(np.arange(len(dataset)), len(dataset) // 32 + 1):
            batch = dataset.batch(indices)
            batch["token"].x = torch.zeros(batch["token"].num_nodes, encoder.width)
            model(to_device(batch, encoder.transformer.device))
    for hook in hooks:
        hook.remove()
    return 2 * float(sum(multiply_adds)) / len(dataset)


def _count_multiply_adds(layer, inputs):
    if isinstance(layer, nn.Linear):
        return inputs[0].numel() * layer.out_features
    if isinstance(layer, KANLinear):
        return inputs[0].numel() * layer.out_features * (1 + layer.spline_weight.size(1))
    if isinstance(layer, Attention):
        return 2 * layer.lin_key.in_features * (inputs[1].source.sizes @ inputs[1].target.sizes)
    return 0
