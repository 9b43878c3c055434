import json
import shutil
import sys
import textwrap

import pytest

import kgmsa
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.registry import Registry
from kgmsa.testing import check_model

pytestmark = pytest.mark.usefixtures("small_presets")

PLUGIN_SOURCE = """
    import torch
    from kgmsa.datasets import Reader
    from kgmsa.schema import Corpus, Record, Task

    class Halve(torch.nn.Module):
        def forward(self, x, edge_index, edge_weight):
            return x / 2

    class CenterOverBatch(torch.nn.Module):
        def forward(self, x, edge_index):
            return x - x.mean(dim=0).nan_to_num()

    class Reviews(Reader):
        def read(self, raw):
            records = [Record(split, "meh film", split, 0) for split in ("train", "valid")]
            return Corpus(Task(), records)

    class ConditionalEdges:
        def __call__(self, graph):
            if len(graph.text) % 2:
                graph["word", "next", "word"].edge_index = torch.tensor([[0], [1]])
            return graph

    class OffByOne:
        def __call__(self, graph):
            words = torch.arange(graph["word"].num_nodes)
            graph["word", "next", "word"].edge_index = torch.stack([words, words + 1])
            return graph

    class TransposedEdges:
        def __call__(self, graph):
            graph["word", "next", "word"].edge_index = torch.zeros(3, 2, dtype=torch.long)
            return graph

    class MisspelledAttribute(torch.nn.Module):
        def forward(self, x, edge_index):
            return self.linn(x)

    class Slang(dict):
        def __init__(self, language):
            super().__init__(Meh=-0.3, film=0)
"""


@pytest.fixture
def my_plugins(tmp_path, monkeypatch):
    (tmp_path / "my_plugins.py").write_text(textwrap.dedent(PLUGIN_SOURCE))
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_plugins", None)


def test_run_code_is_imported_only_with_allow_code(my_plugins, demo_store):
    settings = ["model.knowledge=my_plugins:Halve"]
    run = kgmsa.train(demo_store, epochs=1, set=settings).path
    del sys.modules["my_plugins"]
    for load_run in kgmsa.Predictor, kgmsa.evaluate, lambda run: kgmsa.train(out=run, resume=True):
        with pytest.raises(RunError, match=r"my_plugins:Halve.*--allow-code"):
            load_run(run)
    assert kgmsa.info(run).best_epoch == 1 and "my_plugins" not in sys.modules
    assert len(kgmsa.predict(run, "fine", allow_code=True)) == 1
    assert kgmsa.train(out=run, set=settings, resume=True).best_epoch == 1


def test_encoder_config_cannot_import_code(demo_run, tmp_path):
    config = shutil.copytree(demo_run, tmp_path / "run") / "encoder/config.json"
    (config.parent / "custom.py").write_text("raise SystemExit('imported')")
    overrides = {"auto_map": {"AutoModel": "custom.Model"}, "attn_implementation": "no-such-kernel"}
    config.write_text(json.dumps(json.loads(config.read_text()) | overrides))
    assert len(kgmsa.predict(tmp_path / "run", "fine")) == 1


def test_custom_reader_and_lexicon_are_loaded_from_module(my_plugins, encoder):
    lexicon = {"knowledge": {"lexicon": "my_plugins:Slang", "stem": False}}
    summary = kgmsa.preprocess("my_plugins:Reviews", encoder=encoder, set=lexicon)
    assert summary.path.as_posix() == "datasets/Reviews/processed"
    assert summary.coverage["words"] == 0.5
    run = kgmsa.train(epochs=1).path
    del sys.modules["my_plugins"]
    graph = kgmsa.Predictor(run).graphs_of("so meh")[0]
    assert graph["word"].in_lexicon.tolist() == [False, True] and "my_plugins" not in sys.modules


def test_model_exception_keeps_its_type(demo_store, tmp_path):
    with pytest.raises(TypeError) as raised:
        kgmsa.train(demo_store, out=tmp_path / "run", set=["model.fusion=torch.nn:Identity"])
    assert "the model failed on" in raised.value.__notes__[-1]
    assert not (tmp_path / "run").exists()


def test_model_must_subclass_model(my_plugins, demo_store):
    with pytest.raises(ConfigError, match="must be a subclass of Model"):
        kgmsa.train(demo_store, "my_plugins:Halve")


@pytest.mark.parametrize(
    "setting, message",
    [
        ("transforms=my_plugins:ConditionalEdges", "ConditionalEdges must add the type"),
        ("transforms=my_plugins:OffByOne", "out-of-range edge_index"),
        ("transforms=my_plugins:TransposedEdges", r"shape \[2, num_edges\]"),
    ],
)
def test_failing_plugin_is_reported_before_run_is_created(
    my_plugins, demo_store, tmp_path, setting, message
):
    with pytest.raises(ConfigError, match=message):
        kgmsa.train(demo_store, set=[setting])
    assert not (tmp_path / "runs").exists()


def test_layer_exception_keeps_its_type(my_plugins, demo_store, tmp_path):
    with pytest.raises(AttributeError, match="no attribute 'linn'"):
        kgmsa.train(demo_store, set=["model.knowledge=my_plugins:MisspelledAttribute"])
    assert not (tmp_path / "runs").exists()


def test_transform_exception_keeps_its_type(demo_store, tmp_path):
    with pytest.raises(RuntimeError) as raised:
        kgmsa.train(demo_store, out=tmp_path / "run", set=["transforms=NormalizeScale"])
    assert "the transform NormalizeScale failed" in raised.value.__notes__
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("model, expects_warning", [("mmkt", True), ("kd-msa", False)])
def test_unused_edges_log_warning(model, expects_warning, demo_store, tmp_path, capsys):
    kgmsa.train(demo_store, model, tmp_path, epochs=1, set=["transforms=temporal-edges"])
    assert ("does not seem to use" in capsys.readouterr().err) == expects_warning


def test_modified_reader_code_invalidates_store(my_plugins, encoder, toy_knowledge, tmp_path):
    kgmsa.preprocess("my_plugins:Reviews", encoder=encoder, set=toy_knowledge)
    (tmp_path / "my_plugins.py").write_text(textwrap.dedent(PLUGIN_SOURCE).replace("meh", "fine"))
    with pytest.raises(DataError, match="created with different settings or input files"):
        kgmsa.preprocess("my_plugins:Reviews", encoder=encoder, set=toy_knowledge)


def test_check_model_detects_cross_sample_leakage(my_plugins):
    with pytest.raises(AssertionError, match="differs between batch_size=1"):
        check_model("mmkt", {"knowledge": "my_plugins:CenterOverBatch"})


def test_entry_points_add_names_without_overriding_builtins(my_plugins, tmp_path, monkeypatch):
    (package := tmp_path / "plugin-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    entry_points = "[kgmsa.test_layers]\nhalve = my_plugins:Halve\nmean = my_plugins:Halve\n"
    (package / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("layer", "kgmsa.test_layers", {"mean": "statistics:mean"})
    assert [registry[name].__name__ for name in registry] == ["mean", "Halve"]
