from collections import Counter

from kgmsa.datasets.grouped_split import assign_splits, group_duplicates


def test_grouping_by_shared_keys_is_transitive():
    keys = {"a": [1, 2], "b": [3], "c": [2, 4], "d": [4], "e": []}
    assert group_duplicates(keys) == [["a", "c", "d"], ["b"], ["e"]]


def test_split_has_exact_sizes_preserves_groups_and_ignores_order():
    groups = [[f"{group}-{member}" for member in range(1 + group % 3)] for group in range(150)]
    splits = assign_splits(groups, seed=0)
    assert Counter(splits.values()) == {"train": 240, "valid": 30, "test": 30}
    assert all(len({splits[key] for key in group}) == 1 for group in groups)
    assert assign_splits([group[::-1] for group in reversed(groups)], seed=0) == splits
    assert assign_splits(groups, seed=1) != splits


def test_split_matches_recorded_assignment():
    splits = assign_splits([[str(key)] for key in range(20)], seed=0)
    held_out = {key: split for key, split in splits.items() if split != "train"}
    assert held_out == {"15": "test", "18": "test", "7": "valid", "4": "valid"}
