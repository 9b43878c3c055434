"""Weights cached in oneDNN's bfloat16 format for CPU inference, through private operators."""

from collections.abc import Callable, Iterable
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kgmsa.nn.backends.precision import can_use_cpu_bf16_fast_path

# Stored outside the layers, since oneDNN's tensors can be neither copied nor pickled.
_weight_cache: WeakKeyDictionary[nn.Module, tuple[object, list[Tensor]]] = WeakKeyDictionary()


def get_packed_weights(
    layer: nn.Module,
    input: Tensor,
    get_cache_key: Callable[[], object],
    build_weights: Callable[[], Iterable[Tensor]],
) -> list[Tensor]:
    """Return the weights of ``layer`` in oneDNN's blocked format, or ``[]`` if not applicable.

    The result of ``build_weights`` is cached until the result of ``get_cache_key`` changes.
    """
    if not input.is_cpu or torch.compiler.is_compiling():
        return []
    if layer.training or torch.is_grad_enabled():
        _weight_cache.pop(layer, None)  # a fused optimizer updates weights without bumping _version
        return []
    if not (can_use_cpu_bf16_fast_path(input) and is_onednn_available()):
        return []
    cache_key = get_cache_key()
    if layer not in _weight_cache or _weight_cache[layer][0] != cache_key:
        _weight_cache[layer] = cache_key, [_pack_weight(x) for x in build_weights()]
    return _weight_cache[layer][1]


def apply_packed_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, apply_gelu: bool = False
) -> Tensor:
    """Compute ``linear`` with a ``weight`` from :func:`get_packed_weights`."""
    post_op, algorithm = ("gelu", "none") if apply_gelu else ("none", "")
    operator = torch.ops.mkldnn._linear_pointwise
    return operator(input.bfloat16(), weight, bias, post_op, [], algorithm)


def get_weight_version(weight: Tensor) -> tuple[int, int]:
    """Return a value that changes when ``weight`` is reallocated or modified in place."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


@cache
@torch.inference_mode(False)
def is_onednn_available() -> bool:
    """Return whether this CPU and PyTorch version support each private API of this module."""
    identity = torch.eye(2, dtype=torch.float32, device="cpu")
    try:
        if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        get_weight_version(identity)
        weight, bias = _pack_weight(identity), identity.new_zeros(2)
        apply_packed_linear(identity, weight, bias, apply_gelu=True)
        return apply_packed_linear(identity, weight).float().equal(identity)
    except (AttributeError, RuntimeError, TypeError):  # a missing operator, or another signature
        return False


def _pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16())
