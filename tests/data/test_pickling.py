import pickle
from dataclasses import replace

import numpy as np
import pytest

import kgmsa
from kgmsa.data.ragged import Ragged, load_array
from tests.data.helpers import assert_equal_graphs
from tests.helpers import make_demo_records


def test_dataset_with_attribute_words_pickles(make_store):
    records = [
        replace(record, vision=None, attributes=("sky", record.id))
        for record in make_demo_records(8, 4, 4)
    ]
    dataset = kgmsa.Store(make_store(records).path).dataset("test")
    assert_equal_graphs(pickle.loads(pickle.dumps(dataset))[1], dataset[1])


def test_pickle_excludes_memory_mapped_data(make_store):
    sizes = []
    for train_count in 10, 100:
        dataset = kgmsa.Store(make_store(make_demo_records(train_count, 4, 4)).path).dataset(
            "valid"
        )
        sizes.append(len(pickle.dumps(dataset)))
    assert sizes[1] - sizes[0] < 90  # under one byte per added sample


@pytest.mark.parametrize(
    "select",
    [
        np.asarray,
        np.array,
        np.transpose,
        lambda x: x[1:],
        lambda x: x[::-1],
        lambda x: x.view("u8"),
    ],
)
def test_views_of_memory_mapped_array_round_trip(select, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(-4, 5, dtype=np.int64).reshape(3, 3))
    column = select(load_array(tmp_path / "x.npy"))
    restored = pickle.loads(pickle.dumps(Ragged.from_sizes([len(column)], x=column)))
    np.testing.assert_array_equal(restored.columns["x"], column, strict=True)
