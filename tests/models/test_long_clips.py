import numpy as np
import pytest
import torch

from kgmsa.errors import DataError
from kgmsa.models import Wiring, wiring
from kgmsa.schema import Record
from kgmsa.testing import toy_graphs, toy_model

CHUNK_NODES = 10


@pytest.fixture(autouse=True)
def use_short_chunks(monkeypatch):
    monkeypatch.setattr(wiring, "MAX_CHUNK_NODES", CHUNK_NODES)


def create_dataset(frame_counts, rng):
    return toy_graphs(
        Record(
            str(index),
            "good",
            label=1,
            audio=rng.random((audio_count, 12)),
            vision=rng.random((vision_count, 16)),
        )
        for index, (audio_count, vision_count) in enumerate(frame_counts)
    )


@pytest.mark.parametrize("seed", range(4))
def test_edges_are_complete_within_chunks_and_linear_in_number(seed):
    rng = np.random.default_rng(seed)
    frame_counts = [(10, 90), (0, 40), *rng.integers(1, 100, (4, 2)).tolist()]
    edges = Wiring(create_dataset(frame_counts, rng).batch(range(6))).edges("audio", "vision")
    expected, audio_start, vision_start = set(), 0, 0
    for audio_count, vision_count in frame_counts:
        chunk_count = -(-min(audio_count, vision_count) // CHUNK_NODES)
        expected |= {
            (audio_start + i, vision_start + j)
            for i in range(audio_count)
            for j in range(vision_count)
            if i * chunk_count // audio_count == j * chunk_count // vision_count
        }
        audio_start, vision_start = audio_start + audio_count, vision_start + vision_count
    assert set(map(tuple, edges.edge_index.T.tolist())) == expected
    assert len(expected) <= CHUNK_NODES * (audio_start + vision_start)


@pytest.mark.parametrize("name", ["kd-msa", "mult"])
def test_long_clip_scores_are_independent_of_batching(name):
    dataset = create_dataset([(5, 3), (57, 31), (0, 25)], np.random.default_rng(0))
    model = toy_model(name)
    unbatched_scores = torch.cat([model(dataset.batch([index])).scores for index in range(3)])
    torch.testing.assert_close(
        model(dataset.batch(range(3))).scores, unbatched_scores, atol=1e-5, rtol=1e-4
    )


def test_padded_batch_raises_if_any_dataset_sample_needs_chunking():
    dataset = create_dataset([(5, 3), (57, 31)], np.random.default_rng(0))
    with pytest.raises(DataError, match="more than 10 nodes cannot be padded"):
        Wiring(dataset.with_padding(dataset.padding(1)).batch([0])).edges("audio", "audio")
