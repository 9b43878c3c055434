import json
from dataclasses import replace

import pandas as pd
import pytest

import kgmsa
from kgmsa.cli import main
from kgmsa.errors import ConfigError
from tests.helpers import CPU_FP32, make_demo_records


def test_csv_plot_and_json_outputs_are_consistent(demo_run, make_store, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", str(demo_run), "--robustness", "--json", "--out", str(tmp_path)])
    metrics = json.loads(capsys.readouterr().out)
    table = pd.read_csv(tmp_path / "robustness-test.csv").set_index(["damage", "modality", "rate"])
    assert len(table) == 1 + 3 + 3 + 2 * 2 * 4 == table["mae"].nunique()
    assert table["mae"].iloc[0] == pytest.approx(metrics["mae"])
    assert table["mae"]["dropped", "audio", 0.4] == pytest.approx(metrics["dropped/audio/0.4/mae"])
    assert "seed 0; demo (generated) test" in table["scored"].iloc[0]
    assert (tmp_path / "robustness-test.png").read_bytes().startswith(b"\x89PNG")

    store_without_audio = make_store(
        [replace(record, audio=None) for record in make_demo_records()]
    ).path
    assert kgmsa.evaluate(demo_run, store_without_audio).metrics["mae"] == pytest.approx(
        metrics["removed/audio/1/mae"], abs=1e-5
    )


def test_perturbations_precede_run_transforms_and_support_attribute_words(
    make_store, small_presets, tmp_path
):
    records = [
        replace(record, audio=None, vision=None, attributes=tuple(record.text.split()[:4]))
        for record in make_demo_records(8, 8, 6)
    ]
    overrides = {"edges.explicit": True, "task": "classification"}
    kgmsa.train(make_store(records).path, "kd-msa", tmp_path, epochs=1, set=overrides, **CPU_FP32)
    result = kgmsa.evaluate(tmp_path, robustness=True)
    perturbation_counts = result.robustness.table["damage"].value_counts().to_dict()
    assert perturbation_counts == {"none": 1, "removed": 2, "shuffled": 2, "dropped": 4}
    assert "shuffled" in str(result) and (tmp_path / "robustness-test.png").exists()


def test_existing_table_is_overwritten_unless_it_has_extra_column(demo_run, tmp_path):
    header = ",".join(["damage,modality,rate", *kgmsa.evaluate(demo_run).metrics, "scored"])
    table = tmp_path / "robustness-test.csv"
    for edited in f"{header},notes\n", header.replace(",scored", ",notes,scored\n"):
        table.write_text(edited)
        with pytest.raises(ConfigError, match="refusing to overwrite"):
            kgmsa.evaluate(demo_run, robustness=True, out=tmp_path)
        assert table.read_text() == edited
    table.write_text(f"{header}\n")
    kgmsa.evaluate(demo_run, robustness=True, out=tmp_path)
    assert "shuffled" in table.read_text()


@pytest.mark.parametrize("name", ["robustness-test.csv", "robustness-test.png"])
def test_unrelated_file_is_not_overwritten(name, demo_run, tmp_path):
    (tmp_path / name).write_text("user content")
    with pytest.raises(ConfigError, match=r"refusing to overwrite|exists without"):
        kgmsa.evaluate(demo_run, robustness=True, out=tmp_path)
    with pytest.raises(ConfigError, match="can only be used with --robustness"):
        kgmsa.evaluate(demo_run, out=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user content"]
