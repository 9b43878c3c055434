import os
import pickle
import tracemalloc

import numpy as np
import pytest

from kgmsa.datasets.video.safe_pickle import load_pickle
from kgmsa.errors import DataError

PROTOCOLS = [2, 3, 4, 5]
ARRAY_3D = np.arange(24.0).reshape(2, 3, 4)
ARRAYS = [
    *(ARRAY_3D.astype(dtype) for dtype in ("<f4", ">f8", "f2", "i8", "?")),
    np.asfortranarray(ARRAY_3D),
    ARRAY_3D.transpose(1, 0, 2),
    ARRAY_3D[:, ::2],
    np.zeros((0, 5)),
    np.array(1.5),
    np.array(["好看", ""]),
    np.array([b"id\xff"]),
    np.asfortranarray(np.array([["a", None], [1, 2.5]], object)),
]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_arrays_round_trip(write_file, protocol):
    loaded = load_pickle(write_file("a.pkl", pickle.dumps(ARRAYS * 2, protocol)))
    for array, original in zip(loaded, ARRAYS * 2, strict=True):
        np.testing.assert_array_equal(array, original, strict=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_scalars_containers_and_ragged_arrays_round_trip(write_file, protocol):
    containers = {np.str_("k"): (np.float32(0.5), np.int64(3), np.str_(""), b"", b"\xff", [None])}
    ragged = np.array([np.ones((1, 2)), np.ones((3, 2))], object)
    loaded, clips = load_pickle(write_file("a.pkl", pickle.dumps((containers, ragged), protocol)))
    assert loaded == containers
    assert [clip.shape for clip in clips] == [(1, 2), (3, 2)]


def test_numpy_1_module_paths_are_accepted(write_file):
    content = pickle.dumps([ARRAY_3D, np.float64(2)], 3).replace(b"numpy._core", b"numpy.core")
    array, scalar = load_pickle(write_file("a.pkl", content))
    assert (array.tolist(), scalar) == (ARRAY_3D.tolist(), 2)


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("function", [os.mkdir, np.save])
def test_disallowed_globals_are_rejected_without_execution(
    write_file, tmp_path, protocol, function
):
    content = {"train": [ARRAY_3D, PickledCall(function, str(tmp_path / "output"), 0o700)]}
    path = write_file("a.pkl", pickle.dumps(content, protocol))
    with pytest.raises(DataError, match=f"references the disallowed global .*{function.__name__}"):
        load_pickle(path)
    assert list(tmp_path.iterdir()) == [path]


def test_object_array_from_raw_bytes_is_rejected(write_file):
    path = write_file("a.pkl", PickledCall(np.ndarray, (1,), np.dtype(object), bytes(8)))
    with pytest.raises(DataError, match="corrupt"):
        load_pickle(path)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_truncation_at_any_offset_is_reported(write_file, protocol):
    content = pickle.dumps({"train": ARRAY_3D}, protocol)
    for length in range(0, len(content), 7):
        with pytest.raises(DataError, match=r"a\.pkl is truncated"):
            load_pickle(write_file("a.pkl", content[:length]))


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_peak_memory_is_close_to_file_size(write_file, protocol, dtype):
    arrays = [np.zeros(100_000, dtype) for _ in range(16)]
    path = write_file("a.pkl", pickle.dumps(arrays, protocol))
    tracemalloc.start()
    try:
        load_pickle(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * path.stat().st_size
