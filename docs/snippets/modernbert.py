import numpy as np
import torch

from kgmsa.features.text_encoder import TextEncoder
from kgmsa.testing import write_tiny_encoder

directory = write_tiny_encoder("tiny", "modernbert", num_hidden_layers=3)  # random weights
encoder = TextEncoder.pretrained(str(directory))

token_counts = np.array([150, 12, 30])
ids = torch.randint(5, 100, (token_counts.sum(),))
print(encoder.uses_packing, encoder(ids, token_counts).shape)  # True, [192, 32]
