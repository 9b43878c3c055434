"""Every model is registered, and ``check_model`` detects each contract violation."""

import inspect
import pkgutil
from importlib import import_module

import pytest
from torch import nn

import kgmsa.models
from kgmsa.errors import ConfigError
from kgmsa.models import Model, Output
from kgmsa.models.baselines.concat import Concat
from kgmsa.registry import MODELS
from kgmsa.schema import Task
from kgmsa.testing import check_model, toy_model


def test_every_model_in_the_package_is_registered():
    modules = pkgutil.walk_packages(kgmsa.models.__path__, "kgmsa.models.")
    classes = {
        member
        for module in modules
        for _, member in inspect.getmembers(import_module(module.name), inspect.isclass)
        if issubclass(member, Model) and not inspect.isabstract(member)
    }
    registered = {MODELS[name] for name in MODELS}
    assert classes == {
        model_class for model_class in registered if model_class.__module__.startswith("kgmsa.")
    }


def mix_samples(model, batch, scores):
    return scores - scores.mean()


def read_labels(model, batch, scores):
    return scores + batch.y[:, None] if "y" in batch else scores


def divide_by_frame_count(model, batch, scores):
    return scores / batch["audio"].ptr.diff()[:, None]


def add_unsaved_state(model, batch, scores):
    return scores + model.unsaved


@pytest.mark.parametrize(
    "corrupt_scores, expected_message",
    [
        (mix_samples, "differs between batch_size=1"),
        (read_labels, "label leakage"),
        (divide_by_frame_count, "loss of a batch is not finite"),
        (add_unsaved_state, "saving and loading"),
    ],
)
def test_check_model_rejects_faulty_model(corrupt_scores, expected_message, monkeypatch):
    class FaultyModel(Concat):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.unsaved = nn.Linear(1, 1).bias.item()

        def forward(self, batch):
            return Output(corrupt_scores(self, batch, super().forward(batch).scores))

    monkeypatch.setitem(MODELS._components, "faulty", FaultyModel)
    with pytest.raises(AssertionError, match=expected_message):
        check_model("faulty", tasks=[Task()])


def test_can_use_filters_modalities_and_raises_if_none_remain(monkeypatch):
    class AudioModel(Concat):
        can_use = ("audio",)

    monkeypatch.setitem(MODELS._components, "audio-only", AudioModel)
    check_model("audio-only", tasks=[Task()])
    assert list(toy_model("audio-only").sequences.widths) == ["audio"]
    with pytest.raises(ConfigError, match="AudioModel needs audio"):
        toy_model("audio-only", modalities=["text", "vision"])
