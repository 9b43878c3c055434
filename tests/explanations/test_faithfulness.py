import numpy as np

import kgmsa
from benchmarks.faithfulness import integrated_gradients
from kgmsa.explanations import Sample
from kgmsa.features.packing import build_padded_buckets, group_by_length, split_by_text


def test_integrated_gradients_do_not_depend_on_the_batching(demo_run):
    predictor = kgmsa.Predictor(demo_run, precision="fp32")
    sample = Sample(predictor, predictor.graphs_in(predictor.run.open_training_store(), "valid"), 0)
    expected = integrated_gradients(sample, 0)
    assert expected.any()
    encoder = predictor.model.sequences.encoder
    for build_blocks in build_padded_buckets, group_by_length, split_by_text:
        encoder.build_blocks, encoder.uses_packing = build_blocks, False
        np.testing.assert_allclose(integrated_gradients(sample, 0), expected, atol=1e-5)
