"""Fully connected layers on per-sample feature vectors."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from kgmsa.nn.linear import Float32Linear


def relu_layers(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    """Build a stack of linear layers, each followed by a ReLU and dropout.

    Args:
        widths: The input size, followed by the output size of each layer.
        dropout: The dropout probability.

    Returns:
        A module that maps ``[*, widths[0]]`` to ``[*, widths[-1]]``.
    """
    blocks = ((nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout)) for pair in pairwise(widths))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def score_head(
    in_channels: int, hidden_channels: int, num_outputs: int, dropout: float = 0.0
) -> nn.Sequential:
    """Build a two-layer prediction head.

    Args:
        in_channels: The size of each input.
        hidden_channels: The size of the hidden layer.
        num_outputs: The number of logits or regression outputs.
        dropout: The dropout probability of the hidden layer.

    Returns:
        A module that maps ``[*, in_channels]`` to float32 ``[*, num_outputs]``.
    """
    hidden = relu_layers([in_channels, hidden_channels], dropout)
    return hidden.append(Float32Linear(hidden_channels, num_outputs))
