"""Device-specific operators for message passing."""

import torch_geometric.typing
from torch import Tensor
from torch_geometric.utils import scatter

from kgmsa.nn.backends.precision import can_use_cpu_bf16_fast_path


def scale_messages(messages: Tensor, weight: Tensor) -> Tensor:
    """Multiply ``messages`` ``[E, C]`` by ``weight`` ``[E]``."""
    if can_use_cpu_bf16_fast_path(messages):  # the CPU's scatter kernel still sums in float32
        weight = weight.to(messages.dtype)
    return weight.unsqueeze(1) * messages


def scatter_max(messages: Tensor, index: Tensor, node_count: int) -> Tensor:
    """Return each node's maximum of ``messages`` ``[E, C]``; zeros for a node without any."""
    if messages.is_cuda and not torch_geometric.typing.WITH_TORCH_SCATTER:
        # PyG runs this operator too, but warns that torch-scatter is missing.
        out = messages.new_zeros(node_count, messages.size(1))
        index = index.unsqueeze(1).expand_as(messages)
        return out.scatter_reduce_(0, index, messages, "amax", include_self=False)
    return scatter(messages, index, dim_size=node_count, reduce="max")
