"""Hash a network's weights, to key the caches of its outputs."""

import hashlib
from collections.abc import Iterable

from torch import Tensor


def hash_weights(weights: Iterable[Tensor], prefix: str = "") -> str:
    """Return the SHA-256 of ``prefix`` and the values of ``weights``, on any device and layout."""
    digest = hashlib.sha256(prefix.encode())
    for tensor in weights:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
