"""MMKT's gate on the joint representation."""

from torch import Tensor, nn

from kgmsa.nn.module_utils import format_repr, reset_children


class FeatureGate(nn.Module):
    r"""The element-wise feature gate of `MMKT <https://doi.org/10.3390/app15179815>`__ (eq. 15-16).

    .. math::
        \mathbf{h}' = \sigma(\mathbf{W}_2 \operatorname{ReLU}(\mathbf{W}_1 \mathbf{h}))
        \odot \mathbf{h}

    Args:
        channels: The size of each input and output.
        hidden_channels: The size of the hidden layer.
    """

    def __init__(self, channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.lin1 = nn.Linear(channels, hidden_channels)
        self.lin2 = nn.Linear(hidden_channels, channels)

    def reset_parameters(self) -> None:
        """Reset all learnable parameters."""
        reset_children(self)

    def forward(self, x: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            x: Features, ``[*, channels]``.

        Returns:
            The gated features, ``[*, channels]``.
        """
        return self.lin2(self.lin1(x).relu()).sigmoid() * x

    def __repr__(self) -> str:
        return format_repr(self, self.lin1.in_features, hidden_channels=self.lin1.out_features)
