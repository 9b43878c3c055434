from dataclasses import replace

import pytest
import torch

from kgmsa.data import DropFrames, NoiseFrames, RemoveModality, ShuffleModality
from kgmsa.schema import MODALITIES
from kgmsa.testing import toy_graphs
from kgmsa.testing.toys import get_toy_builder, toy_records

LONG_AUDIO_INDEX = -4  # the toy record with 300 audio frames


def assert_equal_datasets(actual_dataset, expected_dataset):
    actual, expected = (
        dataset.batch(range(len(dataset))).to_dict()
        for dataset in (actual_dataset, expected_dataset)
    )
    assert actual.pop("_global_store") == expected.pop("_global_store")
    for store_key, columns in expected.items():
        torch.testing.assert_close({key: actual[store_key][key] for key in columns}, columns)


@pytest.mark.parametrize("modality", MODALITIES)
def test_remove_modality_equals_missing_modality(modality):
    removal = RemoveModality(modality, get_toy_builder().tokenizer.encode("").ids)
    records_without_modality = [
        replace(record, **{modality: "" if modality == "text" else None})
        for record in toy_records()
    ]
    assert_equal_datasets(toy_graphs(transform=removal), toy_graphs(records_without_modality))


@pytest.mark.parametrize("modality", MODALITIES)
def test_shuffle_modality_is_a_derangement(modality):
    records = [
        replace(record, text=f"{record.text} {index}") for index, record in enumerate(toy_records())
    ]
    dataset = toy_graphs(records)
    records_by_text = {graph.text: record for graph, record in zip(dataset, records, strict=True)}
    sources = [
        records_by_text[graph.text]
        for graph in dataset.with_transform(ShuffleModality("text", dataset))
    ]
    assert len({source.id for source in sources}) == len(records)
    pairs = list(zip(records, sources, strict=True))
    assert all(record.id != source.id for record, source in pairs)
    swapped = [replace(record, **{modality: getattr(source, modality)}) for record, source in pairs]
    shuffled = dataset.with_transform(ShuffleModality(modality, dataset))
    assert_equal_datasets(shuffled, toy_graphs(swapped))


def test_drop_frames_matches_rate_and_preserves_positions():
    graph = toy_graphs()[LONG_AUDIO_INDEX]
    audio_by_rate = [DropFrames("audio", rate)(graph)["audio"] for rate in (0, 0.3, 0.7, 1)]
    assert [nodes.num_nodes for nodes in audio_by_rate] == pytest.approx([300, 210, 90, 0], rel=0.2)
    assert set(audio_by_rate[2].pos.tolist()) < set(audio_by_rate[1].pos.tolist())
    assert audio_by_rate[1].x.equal(graph["audio"].x[audio_by_rate[1].pos])
    assert not DropFrames("audio", 0.3, seed=1)(graph)["audio"].pos.equal(audio_by_rate[1].pos)


def test_noise_frames_matches_rate_and_is_deterministic():
    graph, noise = toy_graphs()[LONG_AUDIO_INDEX], NoiseFrames("audio", 0.4)
    original = graph["audio"].x.clone()
    noisy = noise(graph)["audio"].x
    is_changed = (noisy != original).any(dim=1)
    assert is_changed.float().mean() == pytest.approx(0.4, abs=0.08)
    assert noisy[is_changed].std() == pytest.approx(1, abs=0.1)
    assert noise(graph)["audio"].x.equal(noisy) and graph["audio"].x.equal(original)
    with pytest.raises(ValueError, match="from 0 to 1"):
        NoiseFrames("audio", 40)
