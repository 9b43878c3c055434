"""An edge type. Use it with: --set transforms=nearby_words:NearbyWords"""

import torch
from torch_geometric.transforms import BaseTransform


class NearbyWords(BaseTransform):
    """Joins words that are at most ``reach`` positions apart, as in "not very good"."""

    def __init__(self, reach: int = 2):
        self.reach = reach

    def forward(self, data):
        positions = torch.arange(data["word"].num_nodes)
        distance = (positions.unsqueeze(1) - positions).abs()
        near = (distance > 0) & (distance <= self.reach)
        # Set even when it is empty: every graph of a batch needs every edge type.
        data["word", "near", "word"].edge_index = near.nonzero().T.contiguous()
        return data
