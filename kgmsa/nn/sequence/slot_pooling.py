"""Pooling of variable-length sequences to a fixed length."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from kgmsa.nn.backends.messages import scale_messages
from kgmsa.nn.layout import Layout
from kgmsa.nn.module_utils import format_repr


class SlotPooling(MessagePassing):
    r"""Average pooling of each sequence into a fixed number of time bins (slots).

    It gives the modality branches the same length, so that they can be summed as in eq. 9-10 of
    `KD-MSA <https://doi.org/10.3390/sym17091401>`__.

    .. math::
        \mathbf{y}_s = S \sum_{i=0}^{T-1} \Bigl| \Bigl[\frac{i}{T}, \frac{i+1}{T}\Bigr] \cap
        \Bigl[\frac{s}{S}, \frac{s+1}{S}\Bigr] \Bigr| \, \mathbf{x}_i

    Each of a sequence's :math:`T` nodes is weighted by its overlap with the bin, so a node of a
    short sequence spans several bins. The output is zero for an empty sequence. Nodes outside the
    layout's ``mask`` are ignored.

    Args:
        slots: The number :math:`S` of time bins.
    """

    def __init__(self, slots: int = 8) -> None:
        super().__init__(aggr="sum")
        self.slots = slots

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """Run the forward pass.

        Args:
            x: Node features ``[N, C]``, sorted by sample and time.
            layout: The layout of ``x``.

        Returns:
            The pooled features, ``[B, slots, C]``.
        """
        # In units of 1 / (length * slots) of the sequence, every boundary is an integer.
        lengths = layout.count_pooled_nodes()[layout.index, None]
        node_start = layout.compute_positions()[:, None] * self.slots
        slot_start = torch.arange(self.slots, device=x.device) * lengths
        end = torch.minimum(node_start + self.slots, slot_start + lengths)
        overlap = (end - torch.maximum(node_start, slot_start)) / lengths

        # Each overlap starts at a node or a slot boundary, so there are at most sum(size).
        # A static output size avoids a GPU synchronization.
        size = len(layout), layout.num_samples * self.slots
        pairs = torch.nonzero_static(
            overlap > 0, size=min(sum(size), overlap.numel()), fill_value=-1
        )
        nodes, slots = pairs.clamp(min=0).unbind(dim=1)
        edge_index = torch.stack([nodes, layout.index[nodes] * self.slots + slots])
        weight = overlap[nodes, slots].float() * (pairs[:, 0] >= 0)
        out = self.propagate(edge_index, x=x, weight=weight, size=size)
        return out.unflatten(0, (layout.num_samples, self.slots))

    def message(self, x_j: Tensor, weight: Tensor) -> Tensor:
        """Scale each node by its overlap with the bin.

        :meta private:
        """
        return scale_messages(x_j, weight)

    def __repr__(self) -> str:
        return format_repr(self, slots=self.slots)
