"""MMKT's knowledge layer."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from kgmsa.nn.backends.messages import scatter_max
from kgmsa.nn.edges import has_neighbors
from kgmsa.nn.module_utils import format_repr


class MaxPPMIConv(MessagePassing):
    r"""The graph convolution of `MMKT <https://doi.org/10.3390/app15179815>`__ (eq. 11-12).

    It interpolates between each node and the maximum of its PPMI-weighted neighbors.

    .. math::
        \mathbf{x}'_i = \gamma \mathbf{x}_i
        + (1 - \gamma) \max_{j \in \mathcal{N}(i)} e_{j,i} \, \mathbf{x}_j

    The maximum is element-wise. A node without neighbors is unchanged.

    Args:
        gamma: The initial value of the learnable scalar :math:`\gamma`.
        as_printed: Weight :math:`\mathbf{x}_i` instead of :math:`\mathbf{x}_j`, as printed in
            the paper. The output then does not depend on the neighbors' features.
    """

    def __init__(self, gamma: float = 0.5, as_printed: bool = False) -> None:
        super().__init__(aggr="max")
        self.initial_gamma = gamma
        self.as_printed = as_printed
        self.gamma = nn.Parameter(torch.tensor(float(gamma)))

    def reset_parameters(self) -> None:
        r"""Reset :math:`\gamma` to its initial value."""
        nn.init.constant_(self.gamma, self.initial_gamma)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            x: Node features, ``[N, C]``.
            edge_index: The edges, ``[2, E]``.
            edge_weight: The PPMI of each edge, ``[E]``.

        Returns:
            The updated features, ``[N, C]``.
        """
        message_index = edge_index[1].expand(2, -1) if self.as_printed else edge_index
        neighbor_max = self.propagate(message_index, x=x, edge_weight=edge_weight)
        neighbor_weight = (1 - self.gamma) * has_neighbors(edge_index, len(x)).unsqueeze(1)
        return x + neighbor_weight * (neighbor_max - x)

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        """Scale each source node by its edge weight.

        :meta private:
        """
        return edge_weight.unsqueeze(1) * x_j

    def aggregate(self, inputs: Tensor, index: Tensor, dim_size: int) -> Tensor:
        """Take the element-wise maximum of each node's messages.

        :meta private:
        """
        return scatter_max(inputs, index, dim_size)

    def __repr__(self) -> str:
        return format_repr(self, gamma=self.initial_gamma, as_printed=self.as_printed)
