"""Dropout with faster mask generation on the CPU."""

import torch
from torch import Tensor, nn

from kgmsa.nn.backends.selection import is_reference_backend

_LEVEL_COUNT = 2**16


class BitDropout(nn.Dropout):
    """Dropout that uses 16 random bits per element; ``p`` is rounded to a multiple of 2**-16.

    PyTorch draws one random number per element on a single core, which takes a tenth of a small
    encoder's training step.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Apply dropout; fall back to ``nn.Dropout`` unless training on the CPU."""
        drop_level_count = round(self.p * _LEVEL_COUNT)
        is_supported = self.training and input.is_cpu and 0 < drop_level_count < _LEVEL_COUNT
        if not is_supported or is_reference_backend():
            return super().forward(input)
        random_bits = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        levels = random_bits.view(torch.int16)[: input.numel()].view(input.shape)
        keep_mask = (levels >= drop_level_count - _LEVEL_COUNT // 2).to(input.dtype)
        return input * keep_mask * (_LEVEL_COUNT / (_LEVEL_COUNT - drop_level_count))


def use_bit_dropout(model: nn.Module) -> None:
    """Replace each ``nn.Dropout`` layer of ``model`` with :class:`BitDropout`."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Dropout:
            model.set_submodule(name, BitDropout(layer.p).train(layer.training))
