import importlib
import json
import pickle
import random
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch_geometric.nn import GCNConv, MessagePassing
from torch_geometric.transforms import Compose

import kgmsa
from kgmsa.data import TemporalEdges
from kgmsa.errors import ConfigError, RunError
from kgmsa.experiments.process_pool import _serialize_task
from kgmsa.experiments.tasks import Task
from kgmsa.models import MMKT, NodeEncoder
from kgmsa.models.resolvers import create_knowledge_layer
from kgmsa.registry import Registry
from kgmsa.runs.configuration import merge_user_config, resolve_config
from kgmsa.runs.required_code import check_required_code
from kgmsa.utils import references
from kgmsa.utils.object_digest import compute_code_digest, compute_state_digest
from tests.experiments.models import MeanPoolingModel
from tests.helpers import CPU_FP32, SMALL_DEMO

CELL_SOURCE = """
import torch
from torch_geometric.nn import MessagePassing
from kgmsa.models import MMKT

class Model(MMKT):
    pass

class Conv(MessagePassing):
    def __init__(self, activation=None):
        super().__init__()
        self.activation = activation or torch.nn.Identity()

    def forward(self, x, edge_index):
        return self.activation(x + {factor} * self.propagate(edge_index, x=x))

class Scale:
    def __init__(self, factor=1.0):
        self.factor = factor

    def __call__(self, data):
        data["audio"].x = data["audio"].x * self.factor
        return data

class Shift:
    def __init__(self, offset=0.0):
        self._offset = torch.tensor(offset)

    def __call__(self, data):
        data["audio"].x = data["audio"].x + self._offset
        return data
"""
FAST_TRAINING_OPTIONS = CPU_FP32 | {"epochs": 1, "modalities": "text,audio"}


def clear_references():
    references._objects_by_reference.clear()
    references._registered.clear()


@pytest.fixture(autouse=True)
def isolate_references():
    yield
    clear_references()


@pytest.fixture
def run_cell(monkeypatch):
    """Return a function that executes ``CELL_SOURCE`` in an empty ``__main__``, like Jupyter."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))

    def execute_cell(factor=1):
        exec(CELL_SOURCE.format(factor=factor), vars(main))
        return main

    return execute_cell


def serialize_transforms(*transforms):
    return merge_user_config(overrides={"transforms": transforms})["transforms"]


def test_functions_accept_objects_for_paths(demo_store, demo_run, encoder, toy_knowledge):
    store, store_summary, run = kgmsa.Store(demo_store), *map(kgmsa.info, (demo_store, demo_run))
    predictor = kgmsa.Predictor(run, **CPU_FP32)
    assert kgmsa.info(store) == store_summary and kgmsa.info(predictor) == kgmsa.info(run) == run
    assert kgmsa.Store(store_summary).path == demo_store
    expected = kgmsa.evaluate(demo_run, demo_store)
    assert kgmsa.evaluate(predictor, store) == kgmsa.evaluate(run, store_summary) == expected
    table = predictor.predict(predictor.graphs_in(store_summary, "test")).table
    assert kgmsa.predict(predictor, data=store).table.drop(columns="label").equals(table)
    assert table["id"][0] in str(kgmsa.explain(run, data=store_summary, id=table["id"][0]))
    assert kgmsa.train(store, out=run, resume=True) == run
    settings = SMALL_DEMO | toy_knowledge
    assert kgmsa.preprocess("demo", out=store, encoder=encoder, set=settings).path == demo_store
    assert isinstance(MMKT.from_store(store_summary), MMKT)
    assert isinstance(NodeEncoder.from_store(store_summary, 8), NodeEncoder)


def test_experiments_accept_objects(demo_store, tmp_path):
    class LocalModel(MeanPoolingModel):
        pass

    store, options = kgmsa.Store(demo_store), FAST_TRAINING_OPTIONS | {"modalities": "audio"}
    space = {"learning_rate": [0.1]}
    tuning = kgmsa.tune(store, LocalModel, tmp_path / "search", trials=1, space=space, **options)
    study = kgmsa.compare(store, [LocalModel, tuning], tmp_path / "study", seeds=1, **options)
    assert len(study.table) == 2 and not study.failures
    assert kgmsa.info(study).path == Path(study) and kgmsa.info(tuning).score == tuning.score
    run = kgmsa.train(store, out=tmp_path / "run", config=tuning)
    assert run.config["model"]["name"] == study.table["model"][0]
    options["modalities"] = "audio,vision"
    ablation = kgmsa.ablate(store, LocalModel, tmp_path / "ablation", seeds=1, **options)
    assert len(ablation.table) == 3 and not ablation.failures


def test_run_keeps_notebook_objects_and_requires_them_later(demo_store, tmp_path, run_cell, capsys):
    main = run_cell()
    shift = main.Shift(2.0)
    settings = {
        "model.knowledge": main.Conv,
        "model.knowledge_options.activation": torch.nn.Tanh(),
        "transforms": [main.Scale(3.0), shift],
    }
    run = kgmsa.train(demo_store, main.Model, tmp_path, set=settings, **FAST_TRAINING_OPTIONS)
    assert "kgmsa.register(Conv, Model, Scale, <the same Shift object>" in capsys.readouterr().err
    assert json.loads((tmp_path / "run.json").read_text())["config"] == run.config
    assert run.config["transforms"][0]["factor"] == 3.0

    def predict_table(**options):
        return kgmsa.predict(run, data=demo_store, **options).table

    expected = predict_table()
    shift._offset += 1
    run_cell(factor=50)
    merge_user_config(overrides={"model.knowledge": main.Conv})
    assert predict_table().equals(expected)

    clear_references()
    with pytest.raises(RunError, match=r"kgmsa\.register\(Conv, <the same Shift object>"):
        predict_table(allow_code=True)
    run_cell()
    kgmsa.register(main.Model, main.Conv, main.Scale(), main.Shift(), torch.nn.Tanh())
    with pytest.raises(RunError, match=r"kgmsa\.register\(<the same Shift object>\)"):
        predict_table()
    kgmsa.register(main.Shift(2.0))
    assert predict_table().equals(expected)
    assert "differs from" not in capsys.readouterr().err


def test_registering_changed_code_warns(run_cell, capsys):
    reference = references.create_reference(run_cell().Conv)
    clear_references()
    kgmsa.register(run_cell(factor=2).Conv)
    check_required_code(Path("run"), [reference], False)
    assert "the code of Conv" in capsys.readouterr().err


def test_library_classes_are_recorded_by_name(demo_store):
    store = kgmsa.Store(demo_store)
    objects = {"model": MMKT, "model.knowledge": GCNConv, "transforms": Compose([TemporalEdges(2)])}
    names = {"model.knowledge": "GCNConv", "transforms": [{"name": "temporal-edges", "reach": 2}]}
    first, second = (resolve_config(store, merge_user_config(None, s)) for s in (objects, names))
    assert first == second


def test_importable_class_requires_allow_code_only_in_other_processes():
    name = merge_user_config(model=MeanPoolingModel)["model"]["name"]
    assert name == "tests.experiments.models:MeanPoolingModel"
    check_required_code(Path("run"), [name], False)
    clear_references()
    with pytest.raises(RunError, match="allow_code=True"):
        check_required_code(Path("run"), [name], False)


def test_reloading_a_module_keeps_the_earlier_class(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "reloaded_layers.py").write_text("class Layer:\n    factor = 1\n")
    module = importlib.import_module("reloaded_layers")
    (first,) = serialize_transforms(module.Layer)
    (tmp_path / "reloaded_layers.py").write_text("class Layer:\n    factor = 20\n")
    importlib.reload(module)
    (second,) = serialize_transforms("reloaded_layers:Layer")
    assert [references.resolve_reference(name).factor for name in (first, second)] == [1, 20]


def test_redefined_layer_gets_its_own_propagate_method():
    def define_layer(uses_target):
        class Conv(MessagePassing):
            def forward(self, x, edge_index):
                return self.propagate(edge_index, x=x)

            def message(self, x_j):
                return x_j

            if uses_target:

                def message(self, x_i):
                    return x_i

        return Conv

    x, edge_index = torch.tensor([[1.0], [2.0]]), torch.tensor([[0], [1]])
    layers = [create_knowledge_layer(define_layer(flag), {}, 1, int) for flag in (False, True)]
    assert [layer(x, edge_index)[1].item() for layer in layers] == [1, 2]


def test_instantiated_layer_can_be_sent_to_a_worker():
    class LocalConv(MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    generated_module = LocalConv().propagate.__module__
    assert generated_module.endswith("LocalConv_propagate")
    payload = _serialize_task(Task(0, "", "", int, [references.create_reference(LocalConv)]))
    del sys.modules[generated_module]
    assert LocalConv in pickle.loads(payload)[1].values()


def test_loss_function_resolves_through_any_registry():
    def compute_loss(scores, labels):
        return scores - labels

    reference = merge_user_config(overrides={"model.loss": compute_loss})["model"]["loss"]
    assert Registry("loss", "kgmsa.losses", {})[reference] is compute_loss


def test_instance_with_modified_state_is_not_rebuilt_from_arguments(run_cell):
    transform = run_cell().Scale(2.0)
    transform.extra = 1
    (reference,) = serialize_transforms(transform)
    assert references.resolve_reference(reference).extra == 1


def test_digests_depend_on_values_only():
    def create_function(factor):
        return lambda x: x * factor

    values = random.Random(0).sample(range(10_000), 20)
    for compute_digest in (
        lambda value: compute_code_digest(create_function(value)),
        lambda value: compute_state_digest(partial(max, {str(value), "a"})),
        lambda value: compute_state_digest(partial(max, torch.full((2,), value))),
        lambda value: compute_state_digest(partial(max, torch.full((2,), value).numpy())),
        lambda value: compute_state_digest(torch.nn.LeakyReLU(value)),
    ):
        digests = list(map(compute_digest, values))
        assert digests == list(map(compute_digest, values)) and len(set(digests)) == len(values)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "Trainer"),
        ({"model": int}, "subclass of Model"),
        ({"model.knowledge": GCNConv(1, 1)}, "model.knowledge_options"),
        ({"model.knowledge_options.weight": torch.ones(1)}, "cannot be saved as JSON"),
    ],
)
def test_unsupported_objects_are_rejected(demo_store, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        kgmsa.train(demo_store, out=tmp_path, set=settings)
