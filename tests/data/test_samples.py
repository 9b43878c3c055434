import pickle

import numpy as np
import pytest

from kgmsa.data.collector import SampleCollector
from kgmsa.data.samples import Samples
from kgmsa.errors import DataError
from kgmsa.schema import Record, Task

TASK = Task(("joy", "anger"), multilabel=True)


def test_optional_columns_round_trip_through_save_and_pickle(tmp_path):
    records = [
        Record("a", "fine", label=[1, 0], context=["first", "second"], group="Ann"),
        Record("b", "bad"),
    ]
    SampleCollector(task=TASK).collect(records).save(tmp_path)
    samples = pickle.loads(pickle.dumps(Samples.load(tmp_path)))
    assert set(samples.string_columns) == {"context", "group"}
    assert samples.get_strings("context") == ["first\nsecond", ""]
    assert samples.get_strings("target") == ["", ""]
    np.testing.assert_array_equal(samples.label_matrix, [[1, 0], [np.nan, np.nan]])


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"label": 1}, "a 0 or 1 for each"),
        ({"label": [1, 2]}, "a 0 or 1 for each"),
        ({"context": ["turn", 3]}, "the context of sample 'a'"),
        ({"target": ["phone"]}, "the target of sample 'a'"),
    ],
)
def test_invalid_field_is_rejected(fields, message):
    with pytest.raises(DataError, match=message):
        SampleCollector(task=TASK).collect([Record("a", "fine", **fields)])


def test_array_label_is_rejected_for_a_single_label_task():
    with pytest.raises(DataError, match="not a finite number"):
        SampleCollector(task=Task()).collect([Record("a", "fine", label=np.ones(2))])
