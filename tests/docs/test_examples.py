import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import kgmsa
from kgmsa.schema import Task
from kgmsa.testing import check_model
from tests.helpers import CPU_FP32

EXAMPLES = {
    "gated_conv": ("mmkt", {"knowledge": "gated_conv:GatedConv"}, []),
    "nearby_words": ("mmkt", {"knowledge": "attention"}, ["nearby_words:NearbyWords"]),
    "weighted_sum": ("weighted_sum:WeightedSum", {"channels": 16}, []),
    "shifted_encoder": ("shifted_encoder:ShiftedEncoder", {"channels": 16}, []),
}


def train_example(example):
    model, settings, transforms = EXAMPLES[example]
    overrides = {"model": settings, "transforms": transforms}
    return kgmsa.train(kgmsa.preprocess("demo").path, model, set=overrides, **CPU_FP32)


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_trains_reloads_and_predicts(example, docs_directory):
    run = train_example(example)
    del sys.modules[example]
    reloaded = kgmsa.evaluate(run.path, split="valid", device="cpu", allow_code=True)
    assert example in sys.modules
    assert reloaded.metrics == pytest.approx(run.validation)
    predictions = kgmsa.Predictor(run.path, allow_code=True)(["not good", "awful", ""])
    assert np.isfinite(predictions.table["prediction"]).sum() == 3


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_passes_check_model(example, docs_directory):
    model, settings, transforms = EXAMPLES[example]
    scales = {"scales": 2} if model == "mmkt" else {}
    check_model(model, settings | {"channels": 16} | scales, transforms=transforms)


def test_heterogeneous_example_passes_check_model(docs_directory):
    check_model("hetero_sage:HeteroSAGE", tasks=[Task()])


def test_custom_edges_affect_the_scores(docs_directory):
    predictor = kgmsa.Predictor(train_example("nearby_words").path, "cpu", allow_code=True)
    batch = predictor.graphs_of("the film was not good").batch([0])
    edges = batch["word", "near", "word"]
    assert [3, 4] in edges.edge_index.T.tolist()
    with_edges = predictor.model(batch).scores
    edges.edge_index = edges.edge_index[:, :0]
    assert not torch.allclose(predictor.model(batch).scores, with_edges)


def test_knowledge_layer_example_is_under_30_lines(docs_directory):
    assert len(Path("gated_conv.py").read_text().splitlines()) < 30
