import sys

import pytest

from kgmsa.errors import ConfigError
from kgmsa.registry import MODELS


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])

    def write_source(name, source):
        (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
        path.write_text(source)

    yield write_source
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["user_models", "user_package/models"])
def test_import_from_working_directory_restores_import_state(write_module, name):
    write_module("user_constants", "WIDTH = 7")
    write_module(name, "from user_constants import WIDTH\nclass Model:\n    width = WIDTH")
    path, finders = list(sys.path), list(sys.meta_path)
    assert MODELS[f"{name.replace('/', '.')}:Model"].width == 7
    assert (sys.path, sys.meta_path) == (path, finders)


def test_working_directory_cannot_shadow_a_library(write_module, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write_module("colorsys", "raise SystemExit")
    assert MODELS["colorsys:rgb_to_hsv"](0, 0, 0) == (0, 0, 0)


@pytest.mark.parametrize(
    "name, message",
    [
        ("user_missing:Model", "No module named 'user_missing'"),
        ("user_missing.models:Model", "No module named 'user_missing'"),
        ("user_models.inner:Model", "not a package"),
        ("user_models:Other", "has no Other"),
        ("user_models:Model.Inner", "has no Inner"),
    ],
)
def test_invalid_import_path_raises_config_error(write_module, name, message):
    write_module("user_models", "class Model: pass")
    with pytest.raises(ConfigError, match=f"cannot import the model {name}: .*{message}"):
        MODELS[name]


@pytest.mark.parametrize(
    "source, error_class",
    [("1 / 0", ZeroDivisionError), ("import user_mod", ModuleNotFoundError), ("(", SyntaxError)],
)
def test_exception_in_user_module_keeps_its_type(write_module, source, error_class):
    write_module("user_models", source)
    finders = list(sys.meta_path)
    with pytest.raises(error_class) as raised:
        MODELS["user_models:Model"]
    assert raised.value.__notes__ == ["cannot import the model user_models:Model"]
    assert sys.meta_path == finders
