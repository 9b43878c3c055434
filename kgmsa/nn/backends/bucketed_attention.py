"""Fused attention over samples of unequal length."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kgmsa.nn.backends.buckets import bucket_by_length, pad_node_indices, round_up
from kgmsa.nn.layout import Layout

# The number of padded query-key pairs that costs as much as one more kernel call.
_CPU_MAX_PADDING, _GPU_MAX_PADDING = 8_000, 8_000_000
# CPU softmax is slow unless the row length is a multiple of the SIMD width.
_CPU_KEY_ALIGNMENT = 16


class BucketedAttention:
    """Buckets samples by length, so that one long sample does not pad the whole batch.

    Each bucket is padded to its maximum length and uses one fused kernel call.
    """

    def __init__(self, keys: Layout, queries: Layout) -> None:
        on_cpu = queries.device.type == "cpu"
        max_padding, key_alignment = (
            (_CPU_MAX_PADDING, _CPU_KEY_ALIGNMENT) if on_cpu else (_GPU_MAX_PADDING, 1)
        )
        key_lengths = round_up(keys.sizes, key_alignment)
        groups = list(bucket_by_length(queries.sizes, key_lengths, max_padding))
        self._queries = _BucketPadding(queries, groups, queries.sizes)
        self._keys = _BucketPadding(keys, groups, key_lengths)
        self._masks = [
            None if mask.all() else keys.upload(mask[:, None, None, :]) for mask in self._keys.masks
        ]

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend within each sample. Inputs and output are ``[nodes, heads, channels]``."""
        if not self._masks:
            # The empty sum connects key and value to the graph, so gradients are zero, not None.
            return query * 0 + (key[:0] + value[:0]).sum()
        kernel = _attend_on_cpu if query.is_cpu else scaled_dot_product_attention
        padded = self._queries.pad(query), self._keys.pad(key), self._keys.pad(value), self._masks
        return self._queries.unpad([kernel(*bucket) for bucket in zip(*padded, strict=True)])


@torch.autocast("cpu", enabled=False)
def _attend_on_cpu(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attend in float32: the bfloat16 kernel is several times slower."""
    out = scaled_dot_product_attention(query.float(), key.float(), value.float(), mask)
    return out.to(value.dtype)


class _BucketPadding:
    """Converts query or key nodes to padded buckets and back."""

    def __init__(self, layout: Layout, groups: list[np.ndarray], lengths: np.ndarray) -> None:
        self._layout = layout
        buckets = [pad_node_indices(layout, group, lengths[group].max()) for group in groups]
        #: For each bucket, a mask ``[samples, length]`` that is false for padding.
        self.masks = [mask for _, mask in buckets]
        self._nodes = np.concatenate([np.zeros(0, np.int64), *(x.ravel() for x, _ in buckets)])
        is_identity = np.array_equal(self._nodes, np.arange(len(layout)))
        self._gather_index = None if is_identity else layout.upload(self._nodes)
        self._restore_index: Tensor | None = None

    def pad(self, x: Tensor) -> list[Tensor]:
        """Convert ``[nodes, heads, C]`` to one ``[samples, heads, length, C]`` per bucket."""
        if self._gather_index is not None:
            x = x.index_select(0, self._gather_index)
        parts = zip(x.split([mask.size for mask in self.masks]), self.masks, strict=True)
        return [part.unflatten(0, mask.shape).transpose(1, 2) for part, mask in parts]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        """Invert :meth:`pad`. The output is zero for nodes that are in no bucket."""
        rows = [bucket.transpose(1, 2).flatten(0, 1) for bucket in buckets]
        if self._gather_index is None:
            return torch.cat(rows) if len(rows) > 1 else rows[0]
        if self._restore_index is None:
            is_valid = np.concatenate([mask.ravel() for mask in self.masks])
            indices = np.full(len(self._layout), len(is_valid))
            indices[self._nodes[is_valid]] = np.flatnonzero(is_valid)
            self._restore_index = self._layout.upload(indices)
        zeros = rows[0].new_zeros(1, *rows[0].shape[1:])
        return torch.cat([*rows, zeros]).index_select(0, self._restore_index)
