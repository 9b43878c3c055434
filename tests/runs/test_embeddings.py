import numpy as np

import kgmsa
from kgmsa import Record
from tests.helpers import CPU_FP32


def test_embeddings_align_with_rows_across_chunks_and_skipped_samples(demo_run):
    predictor = kgmsa.Predictor(demo_run, **CPU_FP32)
    texts = ["the film was good", "bad", "a film"]
    assert predictor(texts).embeddings is None
    expected = np.concatenate([predictor(text, embeddings=True).embeddings for text in texts])
    assert len(np.unique(expected, axis=0)) == len(texts)
    invalid = Record("invalid", "good", audio=np.ones((2, 1)))
    predictions = predictor([invalid, *texts * 342], embeddings=True, skip_bad_rows=True)
    assert len(predictions) == 1026
    np.testing.assert_allclose(predictions.embeddings, np.tile(expected, (342, 1)), atol=1e-4)
