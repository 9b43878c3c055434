import math
import shutil

import numpy as np
import pytest

import kgmsa
from kgmsa.knowledge import Exclusions, Lexicon, Matcher
from kgmsa.schema import WORD
from tests.helpers import CPU_FP32, make_demo_records

VALUES = {"love": 0.9, "loved": 0.8, "hate": -0.9, "hated": -0.7, "top notch": 0.5, "meh": -0.1}


def test_shuffle_permutes_values_and_preserves_matches():
    keys, permutations = [*VALUES, "loving", "table"], set()
    for seed in range(5):
        matcher = Matcher(Lexicon("", "", VALUES), Exclusions(), stem=True, shuffle_seed=seed)
        *values, stemmed_value, unknown_value = map(matcher.value, keys)
        assert sorted(values) == sorted(VALUES.values())
        assert stemmed_value == matcher.value("love") and math.isnan(unknown_value)
        permutations.add(tuple(values))
    assert len(permutations) == 5


def test_literals_do_not_change_the_shuffle_of_a_released_run():
    def get_shuffled_values(values):
        matcher = Matcher(Lexicon("", "", values), Exclusions(), stem=False, shuffle_seed=3)
        return list(map(matcher.value, values))

    # Release 0.4.3 stored "<3" as "3", and dropped ":(".
    released_values = get_shuffled_values(VALUES | {"3": 0.3})
    assert get_shuffled_values(VALUES | {"<3": 0.3, ":(": -0.2}) == [*released_values, -0.2]
    assert released_values != [*VALUES.values(), 0.3]


def test_shuffle_is_saved_in_run_and_leaves_store_manifest_unchanged(demo_store, tmp_path):
    path = shutil.copytree(demo_store, tmp_path / "store")
    settings = {"shuffle_lexicon": True}
    run = kgmsa.train(path, out=tmp_path / "run", epochs=1, seed=3, set=settings, **CPU_FP32).path
    store, predictor = kgmsa.Store(path), kgmsa.Predictor(run, "cpu")
    linker = predictor.run.builder.linker
    assert linker.shuffle_seed == 3 and not np.array_equal(linker.ppmi, store.builder.linker.ppmi)
    assert store.manifest == kgmsa.Store(demo_store).manifest
    in_lexicon_masks = (
        store.tables(builder)[WORD].columns["in_lexicon"]
        for builder in (store.builder, predictor.run.builder)
    )
    assert np.array_equal(*in_lexicon_masks)
    store_predictions = predictor.predict(predictor.graphs_in(store, "test")).table["prediction"]
    record_predictions = predictor(make_demo_records()[-16:]).table["prediction"]
    assert record_predictions.tolist() == pytest.approx(store_predictions.tolist(), abs=1e-5)


def test_view_keys_match_released_store(request, tmp_path):
    shutil.unpack_archive(request.path.parents[1] / "formats/store1-run1.zip", tmp_path)
    store = kgmsa.Store(tmp_path / "store")
    assert store.add_word_view(store.builder.linker) == store.views["words"]
    assert store.add_token_view(store.builder) == store.views["tokens"]
