import numpy as np
import pytest
import torch

from benchmarks.speed.reference import REFERENCE_MODELS, PaddedBatch
from kgmsa.testing import toy_graphs, toy_model, toy_targets
from tests.small_models import SMALL_MODELS

pytest.importorskip("kan")
#: pykan is too slow for the default widths.
SIZE_SETTINGS = {"mmkt": {}, "kd-msa": SMALL_MODELS["kd-msa"]}


@pytest.mark.parametrize("lengths", [None, {"text": 100, "vision": 70}], ids=["unpadded", "padded"])
@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_model_matches_reference_outputs_and_gradients(name, lengths):
    dataset, model = toy_graphs(), toy_model(name, SIZE_SETTINGS[name])
    with torch.no_grad():  # constant initial values would mask an incorrect weight mapping
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    reference, batch = REFERENCE_MODELS[name](model).eval(), dataset.batch(np.arange(len(dataset)))
    targets, output = toy_targets(model, dataset), model(batch)
    loss = model.loss(output, targets)
    reference_scores, reference_loss = reference(PaddedBatch.of(batch, lengths), targets.label)
    torch.testing.assert_close(
        (output.scores, loss), (reference_scores, reference_loss), atol=1e-4, rtol=0
    )

    (loss + reference_loss).backward()
    expected = reference.weights | dict(
        reference.encoder.named_parameters("sequences.encoder.transformer")
    )
    for key, weight in expected.items():
        torch.testing.assert_close(model.get_parameter(key).grad, weight.grad, atol=1e-4, rtol=1e-3)
