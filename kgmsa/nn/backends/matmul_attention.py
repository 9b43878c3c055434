"""Attention by bfloat16 batched matrix multiplication, about twice as fast for CPU inference."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kgmsa.nn.backends.buckets import bucket_by_length, pad_node_indices, round_up
from kgmsa.nn.backends.precision import can_use_cpu_bf16_fast_path
from kgmsa.nn.layout import Layout

# Each shape requires new kernels, and a bucket's attention weights should fit in the CPU cache.
_LENGTH_MULTIPLE, _MAX_PADDING, _MAX_BUCKET_PAIRS = 16, 20_000, 2**18
# A smaller batch does not amortize kernel creation; a longer sample would use too much memory.
_MIN_BATCH_PAIRS, _MAX_SAMPLE_PAIRS = 2**15, 2**24
# The limit of a softmax denominator and its reciprocal; beyond it, bfloat16 logits are too coarse.
_MAX_DENOMINATOR = 1e8


def supports_matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, pair_counts: np.ndarray
) -> bool:
    """Return whether this backend applies; ``pair_counts`` has the query-key pairs per sample."""
    return (
        can_use_cpu_bf16_fast_path(query)
        and query.dtype == key.dtype == value.dtype == torch.bfloat16
        and query.shape[1:] == key.shape[1:] == value.shape[1:]
        and not torch.is_grad_enabled()
        and pair_counts.sum() >= _MIN_BATCH_PAIRS
        and pair_counts.max() <= _MAX_SAMPLE_PAIRS
    )


@dataclass(frozen=True)
class _Bucket:
    """Row indices ``[samples * heads, length]`` into inputs with one row per node and head."""

    query_indices: Tensor
    key_indices: Tensor
    #: 0 for padding, else 1, ``[samples, length, channels]``. Broadcasting is not vectorized.
    key_mask: Tensor


class BatchedMatmulAttention:
    """Attention whose softmax does not subtract the row maximum, so it needs only one pass."""

    def __init__(self, keys: Layout, queries: Layout, heads: int, channels: int) -> None:
        query_step = min(_LENGTH_MULTIPLE, queries.sizes.max())
        lengths = round_up(queries.sizes, query_step), round_up(keys.sizes, _LENGTH_MULTIPLE)
        head_index = torch.arange(heads).unsqueeze(1)
        # The output row of each query's first head, and the stride between heads. Row 0 is zero.
        first_row, stride = np.zeros((2, len(queries)), np.int64)
        self._buckets, self._row_count = [], 1
        for group in bucket_by_length(*lengths, _MAX_PADDING, _MAX_BUCKET_PAIRS):
            targets, is_query = pad_node_indices(queries, group, lengths[0][group].max())
            sources, is_key = pad_node_indices(keys, group, lengths[1][group].max())
            samples, positions = is_query.nonzero()
            nodes, length = targets[is_query], targets.shape[1]
            first_row[nodes] = self._row_count + samples * heads * length + positions
            stride[nodes] = length
            self._row_count += heads * targets.size
            rows = [torch.from_numpy(x[:, None] * heads) + head_index for x in (targets, sources)]
            key_mask = torch.from_numpy(is_key).bfloat16().unsqueeze(2).repeat(1, 1, channels)
            self._buckets.append(_Bucket(rows[0].flatten(0, 1), rows[1].flatten(0, 1), key_mask))
        self._restore_index = torch.from_numpy(
            first_row[:, None] + stride[:, None] * np.arange(heads)
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
        """Attend on ``[nodes, heads, channels]``; return ``None`` if logits are out of range."""
        channels = query.size(2)
        scale, unused_bias = math.log2(math.e) / math.sqrt(channels), query.new_zeros(())
        query, key, value = (x.reshape(-1, channels) for x in (query, key, value))
        out = query.new_empty(self._row_count, channels)
        zeros, *bucket_outputs = out.split(
            [1, *(bucket.query_indices.numel() for bucket in self._buckets)]
        )
        zeros.zero_()
        for bucket, bucket_output in zip(self._buckets, bucket_outputs, strict=True):
            sample_count, length, _ = bucket.key_mask.shape
            operands = (
                torch.embedding(query, bucket.query_indices),
                torch.embedding(key, bucket.key_indices).mT,
            )
            weights = torch.baddbmm(unused_bias, *operands, beta=0, alpha=scale).exp2_()
            denominators = torch.bmm(weights.view(sample_count, -1, length), bucket.key_mask)
            denominators = denominators.view_as(bucket_output)
            minimum, maximum = map(float, denominators.aminmax())
            if not 1 / _MAX_DENOMINATOR < minimum <= maximum < _MAX_DENOMINATOR:
                return None
            values = torch.embedding(value, bucket.key_indices)
            values.view(sample_count, -1, length, channels).mul_(bucket.key_mask.unsqueeze(1))
            numerators = torch.bmm(weights, values).view_as(bucket_output)
            torch.div(numerators, denominators, out=bucket_output)
        return torch.embedding(out, self._restore_index)
