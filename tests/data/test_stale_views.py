"""Stores and runs whose views an earlier version of text cleaning wrote."""

import dataclasses
import errno
import re
import shutil
from pathlib import Path

import pytest

import kgmsa
from kgmsa.data import store as store_module
from kgmsa.data import word_linker
from kgmsa.data.word_linker import WordLinker
from kgmsa.experiments.options import compute_data_identity
from tests.helpers import CPU_FP32, make_demo_records

FROZEN_ENCODER = {"encoder.freeze": True}
RECORDS = [
    dataclasses.replace(record, text=f"www.x.com,terrible {record.text}")
    for record in make_demo_records(8, 4, 4)
]


def interrupt_training(row):
    raise InterruptedError


@pytest.fixture
def stale_store(make_store, monkeypatch, tmp_path):
    """A store, and an unfinished run with a frozen encoder.

    Both were written when URL removal also deleted the word after the URL.
    """
    with monkeypatch.context() as patch:
        patch.setattr(word_linker, "clean_text", lambda text, _: re.sub(r"www\S+ ", "", text))
        for module in word_linker, store_module:
            patch.setattr(module, "TEXT_VERSION", 1)
        path = make_store(RECORDS).path
        options = {"epochs": 2, "set": FROZEN_ENCODER, "on_epoch": interrupt_training}
        with pytest.raises(InterruptedError):
            kgmsa.train(path, out=tmp_path / "run", **options, **CPU_FP32)
    return path


def list_views(store_path):
    return sorted(view.name for view in (store_path / "views").iterdir())


def test_dataset_and_preprocess_rebuild_stale_views(stale_store, make_store):
    rerun_path = shutil.copytree(stale_store, stale_store.with_name(f"{stale_store.name}-copy"))
    expected = kgmsa.Store(make_store(RECORDS).path)
    manifest = (stale_store / "manifest.json").read_bytes()
    for path in stale_store, make_store(RECORDS, out=rerun_path).path:
        store = kgmsa.Store(path)
        assert store.dataset()[0].text.startswith(",terrible")
        assert set(list_views(path)) >= set(list_views(expected.path))
        assert store.dataset()[0]["token"].id.equal(expected.dataset()[0]["token"].id)
        assert store.builder.linker.has_same_fitted_state(expected.builder.linker)
        assert compute_data_identity(store) == compute_data_identity(expected)
    assert (stale_store / "manifest.json").read_bytes() == manifest


def test_resume_preserves_vocabulary_and_recomputes_token_states(
    stale_store, tmp_path, monkeypatch
):
    run = kgmsa.train(out=tmp_path / "run", resume=True, device="cpu").path
    assert sum(name.startswith("states-") for name in list_views(stale_store)) == 2
    predictor, store = kgmsa.Predictor(run, "cpu"), kgmsa.Store(stale_store)
    assert not predictor.run.builder.linker.has_same_fitted_state(store.builder.linker)
    expected = predictor(RECORDS[-4:]).table["prediction"].tolist()

    monkeypatch.delattr(WordLinker, "match_words")  # the rebuilt tables must now be cached
    dataset = predictor.graphs_in(store, "test")
    assert dataset[0].text.startswith(",terrible")
    assert predictor.predict(dataset).table["prediction"].tolist() == pytest.approx(
        expected, abs=1e-5
    )


def test_read_only_store_is_rebuilt_in_temporary_directory(stale_store, tmp_path, monkeypatch):
    # Permission bits do not restrict root.
    def raise_read_only_error(dir):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(store_module, "TemporaryFile", raise_read_only_error)
    views = list_views(stale_store)
    run = kgmsa.train(
        stale_store, out=tmp_path / "new", epochs=1, set=FROZEN_ENCODER, **CPU_FP32
    ).path
    assert kgmsa.evaluate(run).samples == 4
    assert kgmsa.Store(stale_store).dataset()[0].text.startswith(",terrible")
    assert list_views(stale_store) == views


def test_released_store_with_unchanged_text_preserves_view_names(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/store2-run3.zip", tmp_path)
    store = kgmsa.Store(tmp_path / "store")
    assert {key: view.name for key, view in store.views.items()} == vars(store.manifest.views)
