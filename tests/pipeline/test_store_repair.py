import os
import shutil

import pytest

import kgmsa
from kgmsa.errors import DataError
from tests.file_limits import limit_file_size
from tests.helpers import SMALL_DEMO


def read_files(directory):
    paths = filter(os.path.isfile, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    "pattern",
    ["base/labels.npy", "base/audio/x.npy", "views/words-*/ppmi.npy", "views/tokens-*/*/id.npy"],
)
def test_rerun_repairs_a_truncated_store(pattern, encoder, toy_knowledge, tmp_path):
    def preprocess_demo():
        settings = SMALL_DEMO | toy_knowledge
        return kgmsa.preprocess("demo", out=tmp_path / "store", encoder=encoder, set=settings).path

    store = preprocess_demo()
    shutil.copy(toy_knowledge["knowledge"]["lexicon"], store / "user-file.csv")
    expected = read_files(store)
    (path,) = store.glob(pattern)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(DataError, match=r"truncated.*kgmsa preprocess"):
        kgmsa.Store(store).dataset()
    corrupt_files = read_files(store)
    with pytest.raises((OSError, DataError), match="File too large"), limit_file_size(512):
        preprocess_demo()
    assert read_files(store) == corrupt_files
    assert read_files(preprocess_demo()) == expected
