import dataclasses
import os
import random
import resource
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import kgmsa
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models.mmkt import MMKT
from kgmsa.presets import load_preset
from kgmsa.registry import MODELS
from kgmsa.schema import Task
from kgmsa.testing import write_tiny_encoder
from kgmsa.training.step import TrainingStep
from tests.forkserver import run_program, start_program
from tests.helpers import CPU_FP32, SMALL_DEMO, have_equal_weights, make_demo_records
from tests.small_models import SMALL_MODELS

SMALL_BATCHES = {"batch_size": 8}
STATEFUL_SETTINGS = {"modality_dropout": 0.5, "weight_averaging": 0.5, "micro_batch_size": 3}

pytestmark = pytest.mark.usefixtures("small_presets")


@pytest.fixture(scope="module")
def small_run(tmp_path_factory, demo_store):
    """``demo_run`` at the size that ``small_presets`` selects."""
    options = {"epochs": 2, "set": {"model": SMALL_MODELS["mmkt"]}, **CPU_FP32}
    return kgmsa.train(demo_store, out=tmp_path_factory.mktemp("run"), **options).path


def interrupt_at_step(step, monkeypatch):
    original, calls = TrainingStep.step, iter(range(1, 10_000))

    def interrupt_and_step(*arguments):
        if next(calls) == step:
            os.kill(os.getpid(), signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(TrainingStep, "step", interrupt_and_step)


def test_run_saves_best_validation_epoch(demo_run):
    history, summary = pd.read_csv(demo_run / "history.csv"), kgmsa.info(demo_run)
    assert summary.best_epoch == history["epoch"][history["valid_mae"].idxmin()]
    assert kgmsa.evaluate(demo_run, split="valid", **CPU_FP32).metrics == summary.validation
    assert (demo_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert not (demo_run / "checkpoints").exists()


def test_early_stopping_saves_best_weights(demo_store, tmp_path, monkeypatch):
    mae_values, biases, original = iter([3.0, 1.0, 2.0, 2.0]), [], TrainingStep.step

    def return_next_mae(task, labels, predictions):
        return {"mae": next(mae_values) if len(labels) > 1 else 0}

    def step_and_record(training_step, *arguments):
        loss = original(training_step, *arguments)
        biases.append(training_step.model.head[1].bias.clone())
        return loss

    monkeypatch.setattr("kgmsa.training.trainer.score", return_next_mae)
    monkeypatch.setattr(TrainingStep, "step", step_and_record)
    summary = kgmsa.train(demo_store, out=tmp_path, epochs=9, set={"patience": 2}, **CPU_FP32)
    assert summary.best_epoch == 2 and len(biases) == 8
    assert load_file(tmp_path / "model.safetensors")["head.1.bias"].equal(biases[3])


# The main models, and those with state outside their parameters. For every model, check_model
# verifies that the scores do not depend on the labels in a batch.
@pytest.mark.usefixtures("cached_text_encoder")
@pytest.mark.parametrize("model", ["mmkt", "kd-msa", "self-mm", "probe"])
def test_test_labels_do_not_affect_weights_or_predictions(model, make_store, tmp_path):
    records, runs, tables = make_demo_records(), [], []
    for relabel in lambda y: y, lambda y: -y, lambda y: None:
        relabeled = [
            dataclasses.replace(r, label=relabel(r.label)) if r.split == "test" else r
            for r in records
        ]
        store = make_store(relabeled).path
        runs.append(kgmsa.train(store, model, tmp_path / str(len(runs)), epochs=2, **CPU_FP32).path)
        table = kgmsa.predict(runs[-1], data=store, **CPU_FP32).table
        tables.append(table.drop(columns="label", errors="ignore"))
    assert all(have_equal_weights(runs[0], run) for run in runs[1:])
    assert all(tables[0].equals(table) for table in tables[1:])
    with pytest.raises(DataError, match="16 of 16 samples in the test split have no label"):
        kgmsa.evaluate(runs[-1])


def test_train_restores_random_generators(demo_store, tmp_path):
    def sample_random_numbers(function):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        function()
        return random.random(), np.random.rand(), torch.rand(1).item()

    actual = sample_random_numbers(lambda: kgmsa.train(demo_store, "text", tmp_path, epochs=1))
    assert actual == sample_random_numbers(lambda: None)


def test_different_seed_changes_weights(demo_store, small_run, tmp_path):
    assert not have_equal_weights(
        small_run, kgmsa.train(demo_store, out=tmp_path, epochs=2, seed=1, **CPU_FP32).path
    )


@pytest.mark.usefixtures("cached_text_encoder")
@pytest.mark.parametrize(
    "model, step, overrides",
    [("mmkt", 3, {}), ("mmkt", 6, {}), ("kd-msa", 8, {}), ("mmkt", 9, STATEFUL_SETTINGS)],
)
def test_resume_after_sigint_matches_uninterrupted_run(
    model, step, overrides, demo_store, tmp_path, monkeypatch
):
    arguments = {"epochs": 2, "set": SMALL_BATCHES | overrides, "device": "cpu"}
    uninterrupted = kgmsa.train(demo_store, model, tmp_path / "uninterrupted", **arguments).path
    interrupt_at_step(step, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        kgmsa.train(demo_store, model, run := tmp_path / "interrupted", **arguments)
    with pytest.raises(RunError, match="--resume"):
        kgmsa.evaluate(run)
    with FileLock(run / ".lock"), pytest.raises(RunError, match="another process"):
        kgmsa.train(out=run, resume=True)
    kgmsa.train(out=run, resume=True, device="cpu")
    assert have_equal_weights(uninterrupted, run)
    losses = [pd.read_csv(path / "history.csv")["train_loss"] for path in (uninterrupted, run)]
    assert losses[0].equals(losses[1])


def test_resume_allows_runtime_overrides(demo_store, tmp_path, monkeypatch):
    arguments = {"epochs": 1, "set": SMALL_BATCHES, **CPU_FP32}
    uninterrupted = kgmsa.train(demo_store, out=tmp_path / "uninterrupted", **arguments).path
    interrupt_at_step(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        kgmsa.train(demo_store, out=(run := tmp_path / "interrupted"), **arguments)
    overrides = ["activation_checkpointing=true", "tracker=tensorboard"]
    resumed = kgmsa.train(out=run, resume=True, device="cpu", set=overrides)
    assert resumed.config["activation_checkpointing"] and any((run / "logs").iterdir())
    assert have_equal_weights(uninterrupted, run)


def test_resume_after_sigkill_matches_uninterrupted_run(demo_store, tmp_path):
    sizes = [f"model.{key}={value}" for key, value in SMALL_MODELS["mmkt"].items()]
    settings, run = ["batch_size=2", "checkpoint_minutes=0.002", *sizes], tmp_path / "killed"
    options = ["--data", demo_store, "--out", run, "--epochs", "2", "--device", "cpu"]
    arguments = ["train", *options, *(f"--set={s}" for s in settings)]
    with start_program("from kgmsa.cli import main; main()", *arguments) as process:
        while process.is_alive() and not any(run.glob("checkpoints/step-*")):
            time.sleep(0.01)
        process.kill()
    assert kgmsa.info(run).best_epoch is None
    kgmsa.train(out=run, resume=True, device="cpu")
    uninterrupted = kgmsa.train(
        demo_store, out=tmp_path / "uninterrupted", epochs=2, set=settings, device="cpu"
    )
    assert have_equal_weights(uninterrupted.path, run)


def test_resume_rejects_corrupt_checkpoint_and_preserves_unrelated_files(
    demo_store, tmp_path, monkeypatch
):
    interrupt_at_step(1, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        kgmsa.train(demo_store, out=(run := tmp_path / "run"), epochs=2)
    (run / "checkpoints").rename(link_target := tmp_path / "other disk")
    (run / "checkpoints").symlink_to(link_target)
    (link_target / "notes.txt").write_text("mine")
    (optimizer,) = link_target.glob("step-*/optimizer.bin")
    original_bytes = optimizer.read_bytes()
    optimizer.write_bytes(original_bytes[:50])
    with pytest.raises(RunError, match=r"optimizer\.bin is missing or corrupt"):
        kgmsa.train(out=run, resume=True)
    optimizer.write_bytes(original_bytes)
    assert kgmsa.train(out=run, resume=True).best_epoch
    assert [path.name for path in link_target.iterdir()] == ["notes.txt"]


def test_new_best_epoch_preserves_weights_referenced_by_checkpoint(
    demo_store, tmp_path, monkeypatch
):
    def exit_after_epoch_3(row):
        if row["epoch"] == 3:
            raise SystemExit

    mae_values = iter([3.0, 2.0, 1.0, 4.0, 4.0, 4.0])
    monkeypatch.setattr("kgmsa.training.trainer.score", lambda *_: {"mae": next(mae_values)})
    interrupt_at_step(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        kgmsa.train(demo_store, out=tmp_path, epochs=4)
    with pytest.raises(SystemExit):
        kgmsa.train(out=tmp_path, resume=True, on_epoch=exit_after_epoch_3)
    stems = sorted(path.stem for path in tmp_path.glob("checkpoints/*"))
    assert stems == ["epoch-1", "step-000000002"]
    assert kgmsa.train(out=tmp_path, resume=True).best_epoch == 1


def test_resume_rejects_truncated_best_weights_without_deleting_files(
    demo_store, tmp_path, monkeypatch
):
    interrupt_at_step(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        kgmsa.train(demo_store, out=tmp_path, epochs=2)
    best = tmp_path / "checkpoints" / "epoch-1.safetensors"
    best.write_bytes(best.read_bytes()[:-100])
    files = set(tmp_path.rglob("*"))
    with pytest.raises(RunError, match=r"epoch-1\.safetensors is missing or corrupt"):
        kgmsa.train(out=tmp_path, resume=True)
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("size_ratio", [0.5, 1.5], ids=["weights", "optimizer"])
def test_short_write_reports_os_error_and_preserves_previous_checkpoint(
    size_ratio, demo_store, tmp_path, monkeypatch
):
    interrupt_at_step(1, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        kgmsa.train(demo_store, out=tmp_path, epochs=2, set=SMALL_BATCHES)
    (weights,) = tmp_path.glob("checkpoints/step-*/model.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size_ratio * weights.stat().st_size), limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: .*step-000000002"):
            kgmsa.train(out=tmp_path, resume=True, set=["checkpoint_minutes=0"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.glob("checkpoints/*")) == [weights.parent]
    assert kgmsa.train(out=tmp_path, resume=True).best_epoch


def test_ema_weights_are_validated_and_saved(demo_store, small_run, tmp_path):
    summary = kgmsa.train(
        demo_store, out=tmp_path, epochs=2, set={"weight_averaging": 1}, **CPU_FP32
    )
    assert kgmsa.evaluate(tmp_path, split="valid", **CPU_FP32).metrics == summary.validation
    losses = [pd.read_csv(run / "history.csv")["train_loss"] for run in (small_run, tmp_path)]
    assert losses[0].equals(losses[1]) and not have_equal_weights(small_run, tmp_path)


def test_modality_dropout_drops_audio_and_vision_in_training_only(
    demo_store, tmp_path, monkeypatch
):
    presence_masks, original = {True: [], False: []}, MMKT.forward

    def record_modalities(model, batch):
        sizes = [batch[node_type].ptr.diff() for node_type in ("token", "audio", "vision")]
        presence_masks[model.training].append(torch.stack(sizes, dim=1) > 0)
        return original(model, batch)

    monkeypatch.setattr(MMKT, "forward", record_modalities)
    kgmsa.train(demo_store, out=tmp_path, epochs=4, set={"modality_dropout": 0.4})
    train_fractions, valid_fractions = (
        torch.cat(presence_masks[mode]).float().mean(0) for mode in (True, False)
    )
    assert (
        train_fractions.tolist() == pytest.approx([1, 0.6, 0.6], abs=0.1)
        and valid_fractions.min() > 0.9
    )


def test_tensorboard_logs_losses_and_metrics(demo_store, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    kgmsa.train(demo_store, out=(run := tmp_path / "run"), epochs=2, set=["tracker=tensorboard"])
    logged = events.EventAccumulator(str(run / "logs" / "run")).Reload()
    assert [event.step for event in logged.Scalars("step_loss")] == [1, 2, 3, 4]
    mae_values = pd.read_csv(run / "history.csv")["valid_mae"].tolist()
    assert [event.value for event in logged.Scalars("valid_mae")] == pytest.approx(mae_values)
    with pytest.raises(ConfigError, match="unknown tracker 'board'"):
        kgmsa.train(demo_store, out=tmp_path / "other", set=["tracker=board"])
    assert not (tmp_path / "other").exists()


def test_resume_rejects_changed_config_or_data(small_run, demo_store, make_store):
    assert kgmsa.train(demo_store, "mmkt", small_run, epochs=2, resume=True).best_epoch
    with pytest.raises(ConfigError, match="epochs was 2, now 3"):
        kgmsa.train(out=small_run, epochs=3, resume=True)
    with pytest.raises(DataError, match="differs from its training data"):
        kgmsa.train(make_store(make_demo_records()).path, out=small_run, resume=True)


def test_existing_output_path_is_not_overwritten(demo_store, small_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in small_run, tmp_path, tmp_path / "notes.txt":
        with pytest.raises(RunError, match="already exists"):
            kgmsa.train(demo_store, out=out)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_working_directory_can_be_run_directory(demo_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kgmsa.train(demo_store, "kd-msa", ".", modalities="audio", epochs=1)
    assert len(kgmsa.predict(".", data=demo_store)) == 16
    with pytest.raises(DataError, match="trained without text"):
        kgmsa.predict(".", "fine")


def test_train_without_arguments_uses_default_store(tmp_path, monkeypatch, encoder, toy_knowledge):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="found no store"):
        kgmsa.train()
    kgmsa.preprocess("demo", encoder=encoder, set=SMALL_DEMO | toy_knowledge)
    runs = [kgmsa.train(epochs=1).path.as_posix() for _ in range(2)]
    assert runs == ["runs/demo-mmkt-1", "runs/demo-mmkt-2"]
    assert kgmsa.train(resume=True).path.as_posix() == runs[1]
    kgmsa.preprocess(
        "demo", out="datasets/b/processed", encoder=encoder, set=SMALL_DEMO | toy_knowledge
    )
    with pytest.raises(DataError, match="datasets/b/processed, datasets/demo/processed"):
        kgmsa.train()


@pytest.mark.usefixtures("cached_text_encoder")
@pytest.mark.parametrize("model", [name for name in MODELS if not MODELS[name].needs_regression])
def test_training_handles_single_sample_and_single_class_batches(model, make_store, tmp_path):
    labels = 1, 1, 1, 1, -1, 1  # only the validation split has two classes
    records = [
        dataclasses.replace(record, label=label)
        for record, label in zip(make_demo_records(3, 2, 1), labels, strict=True)
    ]
    settings = {"batch_size": 2, "task": "classification"}
    run = kgmsa.train(make_store(records).path, model, tmp_path, epochs=2, set=settings).path
    table = kgmsa.predict(run, "fine").table
    assert table[["p_negative", "p_neutral", "p_positive"]].sum(axis=1)[0] == pytest.approx(1)
    assert set(kgmsa.evaluate(run).metrics) == {"accuracy", "weighted_f1", "macro_f1", "uar"}


def test_regression_is_invariant_to_label_scale(make_store, tmp_path):
    tables = []
    for scale, offset in (1, 0), (1024, 4096):
        records = [
            dataclasses.replace(r, label=r.label * scale + offset) for r in make_demo_records()
        ]
        store, run = make_store(records, Task()).path, tmp_path / str(scale)
        summary = kgmsa.train(store, "kd-msa", run, epochs=2, **CPU_FP32)
        metrics = kgmsa.evaluate(run, split="valid", **CPU_FP32).metrics
        assert metrics == pytest.approx(summary.validation)
        table = kgmsa.predict(run, data=store, **CPU_FP32).table
        tables.append((table[["prediction", "score_text"]] - offset) / scale)
    np.testing.assert_allclose(*tables, atol=1e-3)


def test_sign_classification_rejects_all_positive_labels(make_store, tmp_path):
    stars = [dataclasses.replace(r, label=1 + n % 5) for n, r in enumerate(make_demo_records())]
    with pytest.raises(DataError, match=r"targets from 1 to 5; .* reader.task=classification"):
        kgmsa.train(make_store(stars, Task()).path, out=tmp_path, set=["task=classification"])


def test_unimodal_labels_train_the_decoders(make_store, tmp_path, monkeypatch):
    # The small decoder does not move its scores by 1 within one epoch.
    monkeypatch.setattr("kgmsa.runs.configuration.load_preset", load_preset)
    baseline_records = make_demo_records()
    unimodal_records = [
        dataclasses.replace(r, unimodal_labels={"audio": 3.0}) for r in baseline_records
    ]
    scores = []
    for name, records in ("baseline", baseline_records), ("unimodal", unimodal_records):
        store = make_store(records).path
        settings = {"batch_size": 4, "model.layers": 1}
        kgmsa.train(store, "kd-msa", tmp_path / name, modalities="audio", epochs=1, set=settings)
        scores.append(kgmsa.predict(tmp_path / name, data=store).table["score_audio"].mean())
    assert scores[1] > scores[0] + 1


def test_explicit_edges_match_fused_attention_in_training(demo_store, small_run, tmp_path):
    kgmsa.train(demo_store, out=tmp_path, epochs=2, set={"edges.explicit": True}, **CPU_FP32)
    tables = [
        kgmsa.predict(run, data=demo_store, **CPU_FP32).table for run in (small_run, tmp_path)
    ]
    np.testing.assert_allclose(tables[0]["prediction"], tables[1]["prediction"], atol=1e-3)


def test_frozen_encoder_output_is_cached(make_store, encoder, tmp_path, monkeypatch):
    store, frozen = (
        make_store(make_demo_records()).path,
        {"set": {"encoder.freeze": True}, **CPU_FP32},
    )
    first = kgmsa.train(store, out=tmp_path / "first", epochs=2, **frozen)
    uncached_metrics = kgmsa.evaluate(first.path, split="valid", **CPU_FP32).metrics
    assert uncached_metrics == pytest.approx(first.validation, abs=1e-4)
    key = "embeddings.word_embeddings.weight"
    saved_embeddings = load_file(first.path / "model.safetensors")[
        f"sequences.encoder.transformer.{key}"
    ]
    assert saved_embeddings.equal(load_file(encoder / "model.safetensors")[key])

    batch_sizes, original = [], TextEncoder.forward
    monkeypatch.setattr(
        TextEncoder,
        "forward",
        lambda self, ids, sizes: batch_sizes.append(len(sizes)) or original(self, ids, sizes),
    )
    assert have_equal_weights(
        first.path, kgmsa.train(store, out=tmp_path / "second", epochs=2, **frozen).path
    )
    assert batch_sizes == [3, 3, 2, 5]  # only the load-time check and the attribute nodes' names


def test_encoder_override_retokenizes_texts(demo_store, tmp_path):
    other_encoder = write_tiny_encoder(tmp_path / "encoder")
    tokenizer = other_encoder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"film"', '"movie"'))
    run = kgmsa.train(demo_store, out=tmp_path / "run", encoder=other_encoder, epochs=1).path
    store = kgmsa.Store(demo_store)
    dataset = kgmsa.Predictor(run).graphs_in(store, "train")
    assert dataset.sizes("token").sum() > store.dataset("train").sizes("token").sum()


def test_non_finite_loss_stops_training(demo_store, tmp_path, monkeypatch):
    monkeypatch.setattr(MMKT, "loss", lambda _, output, targets: output.scores.sum() * torch.nan)
    with pytest.raises(RunError, match="the loss became nan at step 1"):
        kgmsa.train(demo_store, out=tmp_path)


def test_training_imports_no_lexicon_libraries(tmp_path, encoder):
    pytest.importorskip("senticnet")
    store = kgmsa.preprocess("demo", out=tmp_path / "store", encoder=encoder, set=SMALL_DEMO).path
    program = (
        "import sys, kgmsa; kgmsa.train(sys.argv[1], 'kd-msa', sys.argv[2], epochs=1);"
        "kgmsa.evaluate(sys.argv[2]); assert not {'senticnet', 'nltk', 'kan'} & set(sys.modules)"
    )
    assert run_program(program, store, tmp_path / "run") == 0


def test_resuming_a_finished_run_ignores_another_corrupt_run(demo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "corrupt").mkdir(parents=True)
    (tmp_path / "runs" / "corrupt" / "run.json").write_text("{")
    assert kgmsa.train(out=demo_run, resume=True).path == demo_run
