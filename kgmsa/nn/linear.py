"""Linear and normalization layers for mixed precision."""

import torch
from torch import Tensor, nn

from kgmsa.nn.backends.linear import apply_row_wise, compute_linear
from kgmsa.utils.device import is_cpu_bf16_autocast


class NodeLinear(nn.Linear):
    r"""A :class:`torch.nn.Linear` for inputs whose number of rows varies between batches.

    .. math::
        \mathbf{x}'_i = \mathbf{W} \mathbf{x}_i + \mathbf{b}

    Under CPU bfloat16 autocast, it pads the rows internally so that kernels are reused.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        bias: Whether to learn an additive bias.
    """

    apply_gelu = False  # set by mlp, so that a kernel can fuse the activation

    def forward(self, input: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            input: Features, ``[*, in_features]``.

        Returns:
            The output, ``[*, out_features]``.
        """
        return apply_row_wise(lambda x: compute_linear(self, x, self.apply_gelu), input)


class NodeNorm(nn.LayerNorm):
    """An ``nn.LayerNorm`` whose parameter gradients accumulate in float32 on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalize ``input``, in float32 if gradients are enabled under CPU bfloat16 autocast."""
        if torch.is_grad_enabled() and is_cpu_bf16_autocast(input):
            return super().forward(input.float()).to(input.dtype)
        return super().forward(input)


class RowWiseSequential(nn.Sequential):
    """A sequence of row-wise layers, for which the rows are padded only once."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layers to ``input`` in order."""
        return apply_row_wise(super().forward, input)


class Float32Linear(nn.Linear):
    r"""A :class:`torch.nn.Linear` that runs in float32 even under autocast.

    .. math::
        \mathbf{y} = \mathbf{W} \mathbf{x} + \mathbf{b}

    Use it for output layers: bfloat16 has only two to three significant decimal digits.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        bias: Whether to learn an additive bias.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            input: Features, ``[*, in_features]``.

        Returns:
            The float32 output, ``[*, out_features]``.
        """
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())
