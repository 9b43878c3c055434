import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kgmsa import Store
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.runs.configuration import resolve_config
from kgmsa.schema import Task
from kgmsa.testing import toy_graphs, toy_model
from kgmsa.training import Callback, Trainer
from kgmsa.training.setup import TrainingComponents
from kgmsa.utils.device import DeviceConfig
from tests.helpers import CPU_FP32

SIGN_TASK = Task(classes=("negative", "neutral", "positive"))
TOY_LABELS = np.random.default_rng(0).normal(size=len(toy_graphs()))


def create_dataset(labels=TOY_LABELS):
    dataset = copy.copy(toy_graphs())
    all_labels = np.repeat(np.asarray(labels, float)[:, None], 4, axis=1)
    dataset.samples = dataclasses.replace(dataset.samples, labels=all_labels)
    return dataset


def create_trainer(labels=TOY_LABELS, task=None, **arguments):
    dataset = create_dataset(labels)
    torch.manual_seed(0)
    model = toy_model("text", task=task or Task())
    return Trainer(model, dataset, dataset, **{"epochs": 2, **CPU_FP32, **arguments})


def test_fit_matches_train_and_writes_no_file(demo_store, demo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = Store(demo_store)
    config = resolve_config(store, {"epochs": 2, "precision": "fp32"})
    device_config = DeviceConfig.resolve("cpu", "fp32")
    model = TrainingComponents.prepare(store, config, store.builder, device_config).model
    Trainer(model, store.dataset("train"), store.dataset("valid"), config, device="cpu").fit()
    weights, expected = model.state_dict(), load_file(demo_run / "model.safetensors")
    assert all(weights[name].equal(tensor) for name, tensor in expected.items())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("weight_averaging", [0, 0.5])
def test_model_keeps_weights_of_best_epoch(weight_averaging, monkeypatch):
    mae_values, predictions = iter([3.0, 1.0, 2.0, 1.0]), []
    monkeypatch.setattr(
        "kgmsa.training.trainer.score",
        lambda task, labels, values: predictions.append(values) or {"mae": next(mae_values)},
    )
    trainer = create_trainer(epochs=9, patience=2, weight_averaging=weight_averaging)
    result = trainer.fit()
    assert (result.best_epoch, result.validation, len(result.history)) == (2, {"mae": 1.0}, 4)
    np.testing.assert_array_equal(trainer.predict(create_dataset()), predictions[1])
    assert not np.array_equal(predictions[1], predictions[3]) and not trainer.model.training


def test_predictions_are_on_label_scale():
    predictions = []
    for scale, offset in (1, 0), (1024, 4096):
        trainer = create_trainer(labels := TOY_LABELS * scale + offset)
        result = trainer.fit()
        values = trainer.predict(create_dataset(TOY_LABELS * np.nan))
        assert np.abs(values - labels).mean() == pytest.approx(result.validation["mae"])
        predictions.append((values - offset) / scale)
    np.testing.assert_allclose(*predictions, atol=1e-3)
    with pytest.raises(ConfigError, match="no class probabilities"):
        trainer.predict_probabilities(create_dataset())


def test_classifier_predicts_calibrated_classes():
    trainer, dataset = create_trainer(task=SIGN_TASK, dataset_task=Task()), create_dataset()
    with pytest.raises(RunError, match="call fit first"):
        trainer.predict(dataset)
    result = trainer.fit()
    classes = trainer.predict(dataset)
    assert np.mean(classes == np.sign(TOY_LABELS) + 1) == result.validation["accuracy"]
    np.testing.assert_array_equal(trainer.predict_probabilities(dataset).argmax(1), classes)


def test_callbacks_are_called_in_order():
    events = []

    class Recorder(Callback):
        def on_fit_start(self, trainer):
            events.append("start")

        def on_step_loss(self, trainer, step, loss):
            events.append(f"loss{step}")

        def on_step_end(self, trainer):
            events.append(f"step{trainer.state.step}")

        def on_epoch_end(self, trainer, row):
            events.append(f"epoch{row['epoch']}")

        def on_fit_end(self, trainer, result):
            events.append("end")

    create_trainer(batch_size=10, callbacks=[Recorder()]).fit()
    expected = "start step1 loss1 loss2 epoch1 step2 step3 loss3 loss4 epoch2 step4 end"
    assert " ".join(events) == expected


def test_fit_ignores_existing_gradients_and_can_be_repeated():
    clean, stale = create_trainer(), create_trainer()
    for parameter in stale.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    first_result = stale.fit()
    assert first_result.validation == clean.fit().validation
    second_result = stale.fit()
    assert len(first_result.history) == len(second_result.history) == 2
    assert second_result.validation != first_result.validation


def test_interrupted_fit_restores_random_generators():
    def interrupt(row):
        raise KeyboardInterrupt

    trainer = create_trainer()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(interrupt)
    assert random.getstate() == python_state and torch.get_rng_state().equal(torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


@pytest.mark.parametrize(
    "arguments, error_class, message",
    [
        ({"epochs": 0}, ConfigError, "'epochs' cannot be 0"),
        ({"lr": 0.1}, ConfigError, "no setting 'lr'; valid keys: .*learning_rate"),
        ({"encoder": {"freeze": True}}, ConfigError, "no setting 'encoder.freeze'"),
        ({"select_by": "accuracy"}, ConfigError, "select_by must be one of: mae"),
        ({"labels": TOY_LABELS * np.nan}, DataError, "have no label"),
        ({"task": SIGN_TASK}, DataError, "pass dataset_task=store.task"),
        ({"task": SIGN_TASK, "labels": TOY_LABELS * 0}, DataError, "has the class 'negative'"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error_class, message):
    with pytest.raises(error_class, match=message):
        create_trainer(**arguments)


def test_invalid_model_or_dataset_is_rejected():
    model, dataset = toy_model("text"), create_dataset()
    with pytest.raises(ConfigError, match="Model instance, got <class"):
        Trainer(type(model), dataset, dataset)
    with pytest.raises(DataError, match="train_dataset must be a GraphDataset"):
        Trainer(model, [dataset[0]], dataset)
    with pytest.raises(DataError, match="valid_dataset has no samples"):
        Trainer(model, dataset, dataset[:0])
