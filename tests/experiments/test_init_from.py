"""Studies and searches that start from another run's weights."""

import json
import shutil

import pytest

import kgmsa
from kgmsa.data import Store
from kgmsa.errors import ConfigError
from kgmsa.experiments.folds import build_assignment_table, create_folds
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.experiments.search_space import build_search_space
from tests.helpers import CPU_FP32


def test_default_search_space_keeps_the_architecture(demo_store, demo_run):
    user_config = {"init_from": str(demo_run), "model": {"name": "mmkt"}}
    options = ExperimentOptions(Store(demo_store), user_config, "cpu")
    space = build_search_space(options, options.resolve_config({}), None)
    assert [key for key in space if key.startswith("model.")] == ["model.dropout"]


@pytest.mark.parametrize(("command", "count_name"), [("compare", "seeds"), ("tune", "trials")])
def test_replaced_source_run_is_rejected(command, count_name, demo_store, demo_run, tmp_path):
    source = shutil.copytree(demo_run, tmp_path / "source")
    options = {count_name: 1, "epochs": 1, "set": {"init_from": source}, **CPU_FP32}

    def run_command():
        getattr(kgmsa, command)(demo_store, "text", tmp_path / "out", **options)

    run_command()
    run_command()
    manifest = json.loads((source / "run.json").read_text())
    (source / "run.json").write_text(
        json.dumps(manifest | {"created": "2020-01-01T00:00:00+00:00"})
    )
    with pytest.raises(ConfigError, match=r"init_from\.created"):
        run_command()


def test_assignment_table_marks_excluded_samples(demo_store):
    store = Store(demo_store)
    table = build_assignment_table(store, create_folds(store, 2, False), "test", [[], [0, 2]])
    first, second = (rows["scored"].tolist() for _, rows in table.groupby("fold"))
    assert all(first) and second[:3] == [False, True, False] and all(second[3:])
