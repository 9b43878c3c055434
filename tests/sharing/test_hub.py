import html
import json
import logging
import random
import shutil
import string
from pathlib import Path

import pandas as pd
import pytest
import yaml
from markdown_it import MarkdownIt

import kgmsa
from kgmsa import Predictor
from kgmsa.cli import main
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.pipeline.model_card import escape_markdown, render_card_body
from kgmsa.runs.export import Export, QuantizationReport
from kgmsa.runs.hub import get_run_name
from kgmsa.runs.run import Run
from kgmsa.utils.redaction import redact_path, redact_paths
from tests.helpers import CPU_FP32, make_demo_records
from tests.sharing.mock_hub import TOKEN, Repository

REPO_ID = "owner/moods"


def assert_no_private_data(files, tmp_path_factory):
    for name, content in files.items():
        assert tmp_path_factory.getbasetemp().name.encode() not in content, name
        assert b"site-packages" not in content and b"sample-id-" not in content, name
        assert not name.endswith(".npy") or name.endswith("ppmi.npy")


def assert_same_predictions(first, second, **inputs):
    tables = [kgmsa.predict(run, **inputs, **CPU_FP32).table for run in (first, second)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_a_pushed_run_is_private_and_predicts_identically(
    hub, demo_run, demo_store, tmp_path_factory
):
    summary = kgmsa.push(demo_run, REPO_ID)
    repository = hub.repositories[REPO_ID]
    assert repository.is_private and summary.is_private and summary.revision == repository.head
    assert set(repository.files) == {
        *("README.md", "run.json", "model.safetensors", "encoder/config.json"),
        *(f"graph/{name}" for name in ("inputs.json", "linker.json", "ppmi.npy", "tokenizer.json")),
    }
    assert_no_private_data(repository.files, tmp_path_factory)
    assert_same_predictions(demo_run, REPO_ID, data=demo_store)
    card = repository.files["README.md"].decode()
    mae = kgmsa.info(REPO_ID).validation["mae"]
    for expected in "demo (generated)", "validation split", "seed 0", f"{mae:.4f}", "toy.csv":
        assert expected in card
    assert "vocabulary comes from the training text" in card


def test_commands_accept_an_id_and_do_not_modify_the_snapshot(
    hub, text_run, demo_store, make_store, train_small_run, caplog, monkeypatch
):
    monkeypatch.setattr("kgmsa.pipeline.robustness._plot_robustness", lambda *arguments: None)
    kgmsa.push(text_run, REPO_ID)
    snapshot = kgmsa.info(REPO_ID).path
    files = set(snapshot.rglob("*"))
    assert get_run_name(snapshot) == REPO_ID
    evaluation = kgmsa.evaluate(REPO_ID, demo_store, robustness=True)
    assert evaluation.metrics == kgmsa.evaluate(text_run).metrics
    assert Path("robustness-test.csv").is_file()
    with pytest.raises(DataError, match="does not record the path"):
        kgmsa.evaluate(REPO_ID)
    assert len(kgmsa.explain(REPO_ID, text="a wonderful film").words)
    with pytest.raises(RunError, match="init_from instead"):
        kgmsa.train(out=snapshot, resume=True)
    other_store = make_store(make_demo_records(8, 4, 4))
    with caplog.at_level(logging.WARNING, "kgmsa"):
        kgmsa.evaluate(REPO_ID, other_store)
        assert "without sample hashes" in caplog.text
        caplog.clear()
        fine_tuned = train_small_run(other_store, init_from=REPO_ID)
        assert "(init_from) comes from the Hub without sample hashes" in caplog.text
    assert "new" not in kgmsa.info(fine_tuned).initialization
    kgmsa.push(fine_tuned, "owner/tuned")
    assert b"hub-cache" not in b"".join(hub.repositories["owner/tuned"].files.values())
    assert kgmsa.evaluate("owner/tuned", other_store).samples == 4
    assert len(kgmsa.ensemble([REPO_ID, text_run], "pair").members) == 2
    assert set(snapshot.rglob("*")) == files


def test_an_export_and_an_ensemble_replace_the_previous_files(
    hub, text_run, image_ensemble, image_store, tmp_path_factory
):
    kgmsa.push(text_run, REPO_ID)
    export = kgmsa.export(REPO_ID, "exported")
    first_commit = kgmsa.push(export, REPO_ID).revision
    repository = hub.repositories[REPO_ID]
    assert "run.json" not in repository.files
    assert_no_private_data(repository.files, tmp_path_factory)
    kgmsa.push(image_ensemble, REPO_ID)
    assert "export.json" not in repository.files
    assert_no_private_data(repository.files, tmp_path_factory)
    assert "<b>" not in repository.files["README.md"].decode()
    # The cache keeps each large file in another directory, which the mock's downloads do not.
    weights = kgmsa.info(f"{REPO_ID}@{first_commit}").path / "model.onnx.data"
    blob = weights.resolve()
    blob.symlink_to(blob.rename(Path("shared-blob").absolute()))
    assert_same_predictions(export, f"{REPO_ID}@{first_commit}", text="a wonderful film")
    assert_same_predictions(image_ensemble, REPO_ID, input=image_store.parent / "table.csv")
    assert kgmsa.evaluate(REPO_ID, image_store).metrics == kgmsa.evaluate(image_ensemble).metrics


def test_an_existing_repository_is_not_published_or_overwritten_by_accident(hub, text_run, capsys):
    repository = hub.repositories[REPO_ID] = Repository(is_private=False)
    with pytest.raises(RunError, match="--public"):
        kgmsa.push(text_run, REPO_ID)
    assert not repository.files and not any("preupload" in path for path in hub.requests)
    with pytest.raises(SystemExit) as exc_info:
        main(["push", str(text_run), REPO_ID, "--public"])
    assert exc_info.value.code == 0 and "(public)" in capsys.readouterr().out
    repository.commit_files({"model.safetensors": b"another model"})
    with pytest.raises(RunError, match="not a kgmsa run"):
        kgmsa.push(text_run, REPO_ID, public=True)
    with pytest.raises(RunError, match="has no kgmsa run"):
        Predictor(REPO_ID)


@pytest.mark.parametrize(
    "names", [("config.json", "pytorch_model.bin"), ("run.json", "model.safetensors")]
)
def test_a_repository_of_another_library_is_unchanged(hub, text_run, names):
    repository = hub.repositories[REPO_ID] = Repository(is_private=True)
    repository.commit_files(files := dict.fromkeys(["README.md", *names], b"{}"))
    with pytest.raises(RunError, match="not a kgmsa run"):
        kgmsa.push(text_run, REPO_ID)
    assert repository.files is files


def test_a_push_keeps_the_licence(hub, text_run):
    repository = hub.repositories[REPO_ID] = Repository(is_private=True)
    card = b"---\nlicense: cc-by-nc-4.0\nextra_gated_prompt: Research only\ntags: [old]\n---\n"
    repository.commit_files({".gitattributes": b"", "LICENSE": b"terms", "README.md": card})
    kgmsa.push(text_run, REPO_ID)
    assert repository.files["LICENSE"] == b"terms"
    assert yaml.safe_load(repository.files["README.md"].split(b"---\n")[1]) == {
        "library_name": "kgmsa",
        "language": ["en"],
        "tags": ["kgmsa"],
        "license": "cc-by-nc-4.0",
        "extra_gated_prompt": "Research only",
    }


def test_a_transform_option_with_a_local_path_is_not_uploaded(hub, text_run):
    run = shutil.copytree(text_run, Path("run"))
    contents = json.loads((run / "run.json").read_text())
    contents["config"]["transforms"] = [{"name": "mine:Mask", "words": "/home/user/words.txt"}]
    (run / "run.json").write_text(json.dumps(contents))
    with pytest.raises(RunError, match=r"local path.*/home/user/words\.txt"):
        kgmsa.push(run, REPO_ID)
    assert not hub.requests


def test_the_card_of_an_export_has_comparable_scores_and_requires_no_layer_code(text_run):
    export = Export.copy_from_run(Run(text_run), Path("exported"))
    export.manifest.config["model"]["readout"] = "mine:Readout"
    export.record_quantization("int8", QuantizationReport(7, {"mae": 8.25}, {"mae": 8.5}))
    card = render_card_body(export, REPO_ID)
    assert "8.2500" in card and "8.5000" in card and "on 7 validation samples" in card
    assert "allow_code" not in card


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {}, "HTTP 401.*hf auth login"),
        (403, {}, "HTTP 403.*refused by the mock.*write access"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
    ],
)
def test_an_authorization_error_names_the_cause(hub, text_run, status, headers, message):
    hub.error_response = status, headers
    with pytest.raises(RunError, match=message):
        kgmsa.push(text_run, REPO_ID)
    with pytest.raises(RunError, match=message):
        Predictor.from_pretrained(REPO_ID)


def test_token_and_revision(hub, text_run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_invalid")
    with pytest.raises(RunError, match="cannot push"):
        kgmsa.push(text_run, REPO_ID)
    revision = kgmsa.push(text_run, REPO_ID, token=TOKEN).revision
    with pytest.raises(RunError, match=r"does not exist locally.*requires a token"):
        Predictor.from_pretrained(REPO_ID)
    with pytest.raises(RunError, match="no such revision"):
        Predictor.from_pretrained(REPO_ID, revision="v2", token=TOKEN)
    assert Predictor.from_pretrained(REPO_ID, revision=revision, token=TOKEN).path.name == revision


def test_local_paths_never_reach_the_hub(hub, text_run):
    Path("owner").mkdir()
    Path(REPO_ID).symlink_to(text_run)
    assert Predictor.from_pretrained(REPO_ID).path.samefile(text_run)
    for path in "runs/mmtk", "owner/mods", "./other/moods", Path("other/moods"), "moods", "a/b/c":
        with pytest.raises(RunError, match="does not exist; 'kgmsa train'"):
            Predictor(path)
    with pytest.raises(ConfigError, match="is a local path"):
        Predictor.from_pretrained(REPO_ID, revision="main")
    assert not hub.requests
    with pytest.raises(RunError, match="repository does not exist"):
        Predictor(f"hf://{REPO_ID}")


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("run.json", ["config", "model", "name"], "my_models:Network", "--allow-code"),
        ("run.json", ["config", "transforms"], "moods, my_models:Transform", "--allow-code"),
        ("run.json", ["data", "path"], "store", "names a local path"),
        ("encoder/config.json", ["transformers_weights"], "a/../../b", "names a local path"),
    ],
)
def test_a_download_uses_no_code_or_local_path(hub, text_run, name, keys, value, message):
    kgmsa.push(text_run, REPO_ID)
    files = hub.repositories[REPO_ID].files
    section = contents = json.loads(files[name])
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    files |= {name: json.dumps(contents).encode(), "my_models.py": b""}
    with pytest.raises(RunError, match=message):
        Predictor(REPO_ID)
    assert not any(path.endswith(".py") for path in hub.requests)


def test_relative_paths_are_redacted_but_hub_ids_and_data_are_not():
    Path("networks/resnet").mkdir(parents=True)
    kept = {"name": "google/bert", "eos_token": "</s>", "vocabulary": ["/s"], "lexicon": "a.csv"}
    assert redact_paths(kept) == kept
    paths = {"model": "networks/resnet", "exclusions": "clients/acme.txt", "x": r"C:\Users\a\b"}
    paths |= {"vocabulary": "/home/a/b", "uri": "file:///home/a/b", "y": "~user/b"}
    assert redact_paths(paths) == {key: redact_path(path) for key, path in paths.items()}


def test_escaped_text_renders_literally_in_a_table_cell():
    generator, renderer = random.Random(0), MarkdownIt().enable(["table", "strikethrough"])
    for _ in range(300):
        text = "".join(generator.choices(string.punctuation + "ab_*", k=12))
        page = renderer.render(f"| {escape_markdown(text)} |\n|---|")
        cell = page.partition("<th>")[2].partition("</th>")[0]
        assert "<" not in cell and html.unescape(cell) == text
