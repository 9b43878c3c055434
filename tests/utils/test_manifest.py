import copy
import json
import random
import shutil
import zipfile
from functools import reduce
from pathlib import Path

import pytest

from kgmsa.data import Store
from kgmsa.data.inputs import load_modality_statistics
from kgmsa.data.samples import Samples
from kgmsa.data.store_manifest import StoreManifest
from kgmsa.errors import DataError, RunError
from kgmsa.runs.run import Run
from kgmsa.runs.run_manifest import RunManifest
from kgmsa.settings import as_dict, flatten_settings
from kgmsa.utils.manifest import RUN, STORE

ARCHIVES = sorted((Path(__file__).parents[1] / "formats").glob("*.zip"))
FORMATS = [(STORE, StoreManifest), (RUN, RunManifest)]


@pytest.fixture(params=["store", "run"])
def manifest_case(request, demo_store, demo_run):
    """A manifest's format, its parsed contents, and the class that opens its directory."""
    manifest_format, directory, directory_class = {
        "store": (STORE, demo_store, Store),
        "run": (RUN, demo_run, Run),
    }[request.param]
    return manifest_format, manifest_format.read(directory), directory_class


def select_keys(value, template):
    """Return ``value`` without the keys, at any depth, that later formats added to ``template``."""
    if not isinstance(template, dict):
        return value
    return {key: select_keys(value[key], item) for key, item in template.items()}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.stem)
@pytest.mark.parametrize("manifest_format, schema", FORMATS, ids=["store", "run"])
def test_released_manifests_round_trip(archive, manifest_format, schema, tmp_path):
    with zipfile.ZipFile(archive) as files:
        names = [name for name in files.namelist() if Path(name).name == manifest_format.filename]
        paths = [Path(files.extract(name, tmp_path)) for name in names]
    assert paths
    for path in paths:
        original = path.read_text("utf-8")
        manifest_format.write(path.parent, as_dict(manifest_format.read_as(schema, path.parent)))
        rewritten, expected = path.read_text("utf-8"), json.loads(original)
        if expected.pop("format_version") == manifest_format.version:
            assert rewritten == original
        actual = select_keys(json.loads(rewritten), expected)
        assert json.dumps(actual) == json.dumps(expected)


def test_missing_key_error_names_file_and_key(manifest_case, tmp_path):
    manifest_format, contents, directory_class = manifest_case
    del contents["task"]
    manifest_format.write(tmp_path, contents)
    with pytest.raises(manifest_format.error_class, match=r"\.json is corrupt \(task: Field req"):
        directory_class(tmp_path)


@pytest.mark.parametrize("version", [None, "2", 0, True, [1]])
def test_invalid_format_version_is_reported_as_corrupt(manifest_case, version, tmp_path):
    manifest_format, contents, directory_class = manifest_case
    manifest_format.write(tmp_path, contents | {"format_version": version})
    with pytest.raises(manifest_format.error_class, match=r"corrupt \(format_version is"):
        directory_class(tmp_path)


def test_any_replaced_value_opens_or_raises_error_with_path(manifest_case, tmp_path):
    manifest_format, contents, directory_class = manifest_case
    generator, error_count = random.Random(0), 0
    leaves = [key.split(".") for key, _ in flatten_settings(contents)]
    key_paths = sorted({tuple(leaf[:depth]) for leaf in leaves for depth in (1, 2, 3)})
    for *parents, key in generator.sample(key_paths, 40):
        modified = copy.deepcopy(contents)
        reduce(dict.get, parents, modified)[key] = generator.choice([None, 1.5, "x", [[]]])
        manifest_format.write(tmp_path, modified)
        try:
            directory_class(tmp_path)
        except manifest_format.error_class as error:
            assert str(tmp_path) in str(error)
            error_count += 1
    assert 0 < error_count < 40


def test_invalid_run_config_names_the_manifest(demo_run, tmp_path):
    contents = RUN.read(demo_run)
    contents["config"]["epochs"] = "many"
    RUN.write(tmp_path, contents)
    with pytest.raises(RunError, match=r"run\.json has an invalid config: setting 'epochs'"):
        Run(tmp_path)


@pytest.mark.parametrize("text", ["[]", '{"audio": 1}', "{", "[" * 100_000], ids=range(4))
def test_corrupt_base_metadata_raises_data_error(demo_store, tmp_path, text):
    store = Store(shutil.copytree(demo_store, tmp_path / "store"))
    base = store.path / "base"
    (base / "inputs.json").write_text(text)
    with pytest.raises(DataError, match=r"inputs\.json is .*corrupt"):
        load_modality_statistics(base / "inputs.json")
    assert not store.is_base_readable()
    (base / "samples.json").write_text(text)
    with pytest.raises(DataError, match=r"samples\.json is .*corrupt"):
        Samples.load(base)
