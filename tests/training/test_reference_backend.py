"""The reference backend in the training components."""

import numpy as np
import torch

from kgmsa.nn.backends import use_reference_backend
from kgmsa.nn.backends.bit_dropout import BitDropout
from kgmsa.testing import toy_graphs, toy_model
from kgmsa.training.activation_checkpointing import enable_activation_checkpointing


def test_activation_checkpointing_recomputes_on_the_backend_of_the_forward_pass():
    models = [toy_model("kd-msa", {"layers": 1}) for _ in range(2)]
    enable_activation_checkpointing(models[0])
    batch = toy_graphs().batch(np.arange(4))
    for model in models:
        with use_reference_backend():
            loss = model(batch).scores.sum()
        loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))


def test_bit_dropout_equals_torch_dropout_on_the_reference_backend():
    outputs = []
    for layer in BitDropout(0.3), torch.nn.Dropout(0.3):
        torch.manual_seed(0)
        outputs.append(use_reference_backend()(layer)(torch.ones(100)))
    assert torch.equal(*outputs)
