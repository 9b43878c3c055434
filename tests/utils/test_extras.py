import pytest

from kgmsa.errors import ConfigError
from kgmsa.utils.extras import import_extra


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "optional_module.py").write_text


def test_missing_module_error_names_feature_and_extra():
    with pytest.raises(ConfigError) as exc_info:
        import_extra("absent_module", "media", "decoding")
    assert str(exc_info.value) == "decoding requires absent_module: pip install 'kgmsa[media]'"


def test_missing_transitive_dependency_is_named(write_module):
    write_module("import absent_dependency")
    with pytest.raises(ConfigError, match="requires absent_dependency"):
        import_extra("optional_module", "media", "decoding")


def test_broken_module_keeps_its_exception_type(write_module):
    write_module("raise ImportError('undefined symbol')")
    with pytest.raises(ImportError, match="undefined symbol"):
        import_extra("optional_module", "media", "decoding")
