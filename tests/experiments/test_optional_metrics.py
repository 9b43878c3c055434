import pandas as pd

import kgmsa
from tests.experiments.models import DOUBLED, FAST_OPTIONS, POOLED


def test_study_without_uar_columns_is_summarized_and_extended(demo_store, tmp_path):
    def compare(seed_count):
        options = FAST_OPTIONS | {"seeds": seed_count, "set": ["task=classification"]}
        return kgmsa.compare(demo_store, [POOLED, DOUBLED], tmp_path, **options)

    metrics, path = compare(1).summary.metrics, tmp_path / "results.csv"
    assert metrics[-1] == "uar"
    pd.read_csv(path, dtype=str).drop(columns=["uar", "valid_uar"]).to_csv(path, index=False)
    for seed_count in 1, 2, 2:
        summary = compare(seed_count).summary
        assert summary.metrics == list(summary.models[1].differences) == metrics[:-1]
    assert pd.read_csv(path)["uar"].isna().tolist() == [True, False] * 2
