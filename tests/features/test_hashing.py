import hashlib

import torch

from kgmsa.features.hashing import hash_weights


def test_hash_covers_prefix_and_values_in_row_major_order():
    weight = torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)
    tensors = [torch.nn.Parameter(weight), torch.tensor(3), torch.zeros(0, 2)]
    content = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    assert hash_weights(tensors, "key") == hashlib.sha256(b"key" + content).hexdigest()
