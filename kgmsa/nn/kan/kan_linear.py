"""The Kolmogorov-Arnold layer."""

import math
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from kgmsa.errors import ConfigError
from kgmsa.nn.backends.kan import KANOperands, compute_kan
from kgmsa.nn.kan import pykan
from kgmsa.nn.splines import SPLINE_DEGREE, Grid, evaluate_spline
from kgmsa.utils.device import preserve_random_state

if TYPE_CHECKING:
    from kan.KANLayer import KANLayer


class KANLinear(nn.Module):
    r"""The layer of `"KAN: Kolmogorov-Arnold Networks" <https://arxiv.org/abs/2404.19756>`_.

    It is eq. 2 of `KD-MSA <https://doi.org/10.3390/sym17091401>`__, and equals pykan's
    ``KANLayer`` on a fixed uniform grid.

    .. math::
        y_o = \sum_i w_{oi} \, \mathrm{SiLU}(x_i) + s_{oi} \sum_k c_{oki} \, B_k(x_i)

    :math:`B_k` are the ``grid_size + 3`` cubic B-splines whose support overlaps ``grid_range``, and
    :math:`w`, :math:`s` and :math:`c` are ``base_weight``, ``spline_scale`` and ``spline_weight``.
    The splines are zero from three grid steps outside the range (beyond ±2.2 by default), so
    normalize the input. They are evaluated in at least float32, regardless of the precision of the
    matrix multiplication. Under bfloat16 autocast they are read from a lookup table instead: on a
    CPU for bfloat16 inputs, and on a GPU for all inputs, which are first rounded to bfloat16.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        grid_size: The number of intervals in the grid.
        grid_range: The lower and upper bound of the grid.
        noise_scale: The scale of the splines at initialization.

    Raises:
        ConfigError: If a size is less than 1, or ``grid_range`` is not finite and increasing.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        grid_size: int = 5,
        grid_range: tuple[float, float] = (-1.0, 1.0),
        noise_scale: float = 0.1,
    ) -> None:
        super().__init__()
        if min(in_features, out_features, grid_size) < 1:
            raise ConfigError(
                "in_features, out_features and grid_size must be at least 1, "
                f"got {in_features}, {out_features} and {grid_size}"
            )
        low, high = grid_range
        if not -math.inf < low < high < math.inf:
            raise ConfigError(f"grid_range must be finite and increasing, got {grid_range}")
        self.in_features = in_features
        self.out_features = out_features
        self.grid_size = grid_size
        self.grid_range = (float(low), float(high))
        self.noise_scale = noise_scale
        self.fused = False

        spline_count = grid_size + SPLINE_DEGREE
        self.base_weight = nn.Parameter(torch.empty(out_features, in_features))
        self.spline_scale = nn.Parameter(torch.empty(out_features, in_features))
        self.spline_weight = nn.Parameter(torch.empty(out_features, spline_count, in_features))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Reset all learnable parameters as pykan does, fitting each spline to uniform noise."""
        bound = self.in_features**-0.5
        self.base_weight.uniform_(-bound, bound)
        self.spline_scale.fill_(bound)

        knots = torch.arange(self.grid_size + 1.0)
        grid = Grid.uniform(self.grid_size, (0, self.grid_size), like=knots)
        basis_at_knots = evaluate_spline(grid.compute_offsets(knots.unsqueeze(1))).squeeze(
            2
        )  # [knots, splines]
        noise = torch.rand(self.out_features, len(knots), self.in_features) - 0.5
        fitted = torch.linalg.pinv(basis_at_knots) @ noise
        self.spline_weight.copy_(fitted * self.noise_scale / self.grid_size)

    def fuse(self) -> Self:
        """Enable compiled kernels for the basis functions.

        The kernels are compiled at the first large input, once per device and dtype, and are shared
        by all layers and sizes. If compilation fails, the error is logged and eager mode is used.

        Returns:
            This layer.
        """
        self.fused = True
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            x: Features, ``[*, in_features]``.

        Returns:
            The output, ``[*, out_features]``.

        Raises:
            ValueError: If the last dimension of ``x`` is not ``in_features``.
        """
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x must have shape (*, {self.in_features}), got {tuple(x.shape)}")
        operands = KANOperands(
            self.base_weight, self.spline_scale, self.spline_weight, self.grid_size, self.grid_range
        )
        out = compute_kan(self, x.reshape(-1, self.in_features), operands, self.fused)
        return out.view(*x.shape[:-1], self.out_features)

    @classmethod
    def from_pykan(cls, layer: "KANLayer") -> Self:
        """Convert a pykan layer, multiplying its mask into the weights.

        Args:
            layer: The pykan layer to copy.

        Returns:
            An equivalent layer with the same device and dtype.

        Raises:
            ConfigError: Unless ``layer`` has SiLU and cubic splines on one uniform grid.
        """
        grid_size, grid_range = pykan.read_grid(layer)
        with preserve_random_state():
            converted = cls(layer.in_dim, layer.out_dim, grid_size, grid_range)
        converted.to(layer.coef).load_state_dict(pykan.read_weights(layer))
        return converted

    def to_pykan(self) -> "KANLayer":
        """Convert this layer to pykan. For several layers, use :func:`~kgmsa.nn.to_pykan_model`.

        Returns:
            An equivalent ``KANLayer`` with a copy of the weights.
        """
        return pykan.create_layer(self.state_dict(), self.grid_size, self.grid_range)

    def extra_repr(self) -> str:
        """Return the sizes shown by ``repr``.

        :meta private:
        """
        return (
            f"{self.in_features}, {self.out_features}, "
            f"grid_size={self.grid_size}, grid_range={self.grid_range}"
        )
