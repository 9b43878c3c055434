"""``probe_distillation``: leave-one-out targets, and the loss that uses them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from kgmsa.models import Targets
from kgmsa.runs.class_weights import ClassWeights
from kgmsa.runs.config import parse_trainer_settings
from kgmsa.schema import MODALITIES, Record, Task
from kgmsa.testing import toy_graphs, toy_model
from kgmsa.training import Callback, Trainer, distillation
from kgmsa.training.distillation import add_probe_targets, predict_leave_one_out
from kgmsa.training.objective import LabeledSplit, Objective
from kgmsa.utils.device import DeviceConfig
from tests.helpers import CPU_FP32

CPU = DeviceConfig.resolve("cpu", "fp32")
CLASSES = ("a", "b", "c")


def create_split(labels):
    return LabeledSplit(toy_graphs(), np.stack([labels] * 4, axis=1).astype(float))


@pytest.mark.parametrize("groups", [[], [[0, 5], [1, 2, 3, 7, 11]]], ids=["rows", "groups"])
@pytest.mark.parametrize("seed, width", [(0, 3), (1, 12), (2, 40)])
def test_leave_one_out_matches_refitting(seed, width, groups, monkeypatch):
    monkeypatch.setattr(distillation, "_PENALTIES", [penalty := 2.0])
    rng = np.random.default_rng(seed)
    features, targets = rng.normal(size=(12, width)), rng.normal(size=(12, 2))
    features -= features.mean(axis=0)
    expected = []
    for index, row in enumerate(features):
        held_out = next((rows for rows in groups if index in rows), index)
        x, y = np.delete(features, held_out, axis=0), np.delete(targets, held_out, axis=0)
        centered = x - x.mean(axis=0)
        weights = np.linalg.solve(centered.T @ centered + penalty * np.eye(width), centered.T @ y)
        expected.append((row - x.mean(axis=0)) @ weights + y.mean(axis=0))
    actual = predict_leave_one_out(features, targets, list(map(np.array, groups)))
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_leave_one_out_predictions_remove_label_noise():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 16)) / 4
    signal = 4 * features[:, :1]
    noisy_labels = signal + rng.normal(size=signal.shape)
    predictions = predict_leave_one_out(features - features.mean(axis=0), noisy_labels)
    assert np.square(predictions - signal).mean() < 0.1 * np.square(noisy_labels - signal).mean()


def test_regression_labels_are_interpolated_and_unimodal_labels_are_unchanged():
    model, data = toy_model("concat"), create_split(np.linspace(-2, 2, len(toy_graphs())))
    partial, full = (add_probe_targets(model, data, w, None, CPU).labels for w in (0.25, 1))
    assert not np.allclose(full[:, 0], data.labels[:, 0])
    np.testing.assert_allclose(partial[:, 0], 0.75 * data.labels[:, 0] + 0.25 * full[:, 0])
    np.testing.assert_array_equal(partial[:, 1:], data.labels[:, 1:])


@pytest.mark.parametrize("setting", [None, (1.0, 2.0, 4.0)])
@pytest.mark.parametrize("multilabel", [False, True])
def test_classification_loss_adds_cross_entropy_with_probe_probabilities(multilabel, setting):
    task, indices = Task(CLASSES, multilabel=multilabel), np.arange(len(toy_graphs()))
    labels = (indices[:, None] >> np.arange(3)) % 2 if multilabel else indices % 3
    model, data = toy_model("concat", task=task), create_split(labels)
    class_weights = ClassWeights.fit(setting, task, labels)
    probabilities = add_probe_targets(model, data, 0.7, None, CPU).get_labels(indices)[5:]
    torch.testing.assert_close(probabilities.sum(dim=0), torch.ones_like(probabilities[0]))

    batch, label = data.dataset.batch(indices), torch.tensor(labels).float()
    output = model(batch)
    weights = torch.tensor(class_weights.values).float() if class_weights else None
    if multilabel:
        negative, positive = (1, 1) if weights is None else weights.T
        pos_weight = torch.ones(3) * positive / negative
        soft_loss = negative * binary_cross_entropy_with_logits(
            output.scores, probabilities[1], pos_weight=pos_weight, reduction="none"
        )
    else:
        soft_loss = cross_entropy(output.scores, probabilities.T, weights, reduction="none")
    hard_loss = model.loss(output, Targets(label, dict.fromkeys(MODALITIES, label)))

    targets = add_probe_targets(model, data, 0.7, class_weights, CPU).get_labels(indices)
    expected = 0.3 * hard_loss + 0.7 * soft_loss.mean()
    torch.testing.assert_close(Objective(model)(batch, targets), expected)


@pytest.mark.parametrize("multilabel", [False, True])
def test_class_without_training_samples_gets_no_probability(multilabel):
    labels = np.arange(len(toy_graphs())) % 2 * 2
    data = create_split(np.eye(3)[labels] if multilabel else labels)
    model = toy_model("concat", task=Task(CLASSES, multilabel=multilabel))
    rows = add_probe_targets(model, data, 0.7, None, CPU).labels[:, 5:]
    probabilities = rows[:, 1] if multilabel else rows
    assert not probabilities[:, 1].any() and probabilities[:, [0, 2]].all()
    np.testing.assert_allclose(rows.sum(axis=1), 1)


def test_model_with_injected_layer_gets_targets_from_the_final_text_states():
    data = create_split(np.linspace(-2, 2, len(toy_graphs())))
    injected, plain = toy_model("mag-bert"), toy_model("concat")
    plain.sequences.load_state_dict(injected.sequences.state_dict())
    actual, expected = (add_probe_targets(x, data, 1, None, CPU).labels for x in (injected, plain))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_trainer_computes_targets_before_a_checkpoint_would_be_loaded():
    class OverwriteEncoder(Callback):
        def on_fit_start(self, trainer):
            for parameter in trainer.model.sequences.parameters():
                torch.nn.init.normal_(parameter, std=0.1)

    def get_targets(callbacks, weight):
        torch.manual_seed(0)
        settings = {"epochs": 1, "probe_distillation": weight, **CPU_FP32}
        dataset = toy_graphs()
        trainer = Trainer(toy_model("concat"), dataset, dataset, callbacks=callbacks, **settings)
        trainer.fit()
        return trainer._train.labels

    expected = get_targets([], 0.5)
    np.testing.assert_array_equal(get_targets([OverwriteEncoder()], 0.5), expected)
    assert not np.allclose(get_targets([], None), expected)


def create_auto_split(labeled_modality, sample_count=120):
    """Return generated samples whose class is encoded in one modality, or in none."""
    rng, labels = np.random.default_rng(0), np.arange(sample_count) % 2
    classes = {name: rng.permutation(labels) for name in ("text", "audio")}
    classes[labeled_modality] = labels
    records = [
        Record(
            str(index),
            ("terrible", "wonderful")[classes["text"][index]],
            audio=rng.normal(classes["audio"][index], size=(2, 12)).astype(np.float32),
        )
        for index in range(sample_count)
    ]
    return LabeledSplit(toy_graphs(records), np.stack([labels] * 4, axis=1).astype(float))


def create_speaker_split(get_group):
    """Return generated samples whose audio identifies the speaker, who has one class."""
    rng, speakers = np.random.default_rng(0), np.arange(120) % 10
    voices = 3 * np.eye(12)  # Orthogonal, so that no speaker resembles another by chance.
    records = [
        Record(
            str(index),
            "wonderful",
            audio=rng.normal(voices[speaker], 0.3, (1, 12)).astype(np.float32),
            group=get_group(speaker),
        )
        for index, speaker in enumerate(speakers)
    ]
    return LabeledSplit(toy_graphs(records), np.stack([speakers % 2] * 4, axis=1).astype(float))


def create_auto_model(modalities=("text", "audio"), task=None):
    return toy_model("concat", modalities=modalities, task=task or Task(CLASSES[:2]))


def test_auto_distills_if_text_is_the_weaker_modality(caplog):
    model, data = create_auto_model(), create_auto_split("audio")
    with caplog.at_level("INFO", "kgmsa"):
        actual = add_probe_targets(model, data, "auto", None, CPU)
    expected = add_probe_targets(model, data, 0.7, None, CPU)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    assert "probe_distillation=0.7" in caplog.text and "from audio than from text" in caplog.text


@pytest.mark.parametrize(
    "labeled_modality, model_options",
    [("text", {}), (None, {}), ("audio", {"task": Task()}), ("audio", {"modalities": ["audio"]})],
    ids=["stronger-text", "no-signal", "regression", "no-text"],
)
def test_auto_keeps_the_labels(labeled_modality, model_options):
    data = create_auto_split(labeled_modality)
    assert add_probe_targets(create_auto_model(**model_options), data, "auto", None, CPU) is data


@pytest.mark.parametrize(
    "get_group, is_distilled",
    [("speaker {}".format, False), (lambda _: "", True), (lambda _: "one group", True)],
    ids=["speakers", "no-groups", "one-group"],
)
def test_auto_ignores_a_signal_that_holds_only_within_groups(get_group, is_distilled):
    data = create_speaker_split(get_group)
    result = add_probe_targets(create_auto_model(), data, "auto", None, CPU)
    assert (result is not data) == is_distilled


def test_auto_keeps_the_labels_of_a_large_corpus(monkeypatch):
    data = create_auto_split("audio")
    monkeypatch.setattr(distillation, "_AUTO_MAX_SAMPLE_COUNT", len(data.labels) - 1)
    assert add_probe_targets(create_auto_model(), data, "auto", None, CPU) is data


@pytest.mark.parametrize("weight, expected_weights", [("auto", []), (0.5, [0.5])])
def test_fine_tuning_distills_only_with_an_explicit_weight(weight, expected_weights, monkeypatch):
    actual_weights = []

    def record_weight(model, data, weight, *_):
        actual_weights.append(weight)
        return data

    monkeypatch.setattr("kgmsa.training.trainer.add_probe_targets", record_weight)
    config = parse_trainer_settings({"epochs": 1, "probe_distillation": weight})
    config, dataset = replace(config, init_from="source"), toy_graphs()
    Trainer(toy_model("concat"), dataset, dataset, config=config, device="cpu").fit()
    assert actual_weights == expected_weights
