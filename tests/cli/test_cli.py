import io
import json
import logging
import subprocess
import sys

import pytest

import kgmsa
from kgmsa.cli import main
from kgmsa.errors import BadRowsError, ConfigError
from kgmsa.utils.logging import logger


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run


def test_cli_import_does_not_import_torch():
    program = "import sys, kgmsa.cli; assert not {'torch', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_commands_end_to_end(run_cli, encoder, toy_knowledge, tmp_path):
    (tmp_path / "small.yaml").write_text(json.dumps(toy_knowledge))
    options = "--encoder", encoder, "--config", "small.yaml", "--set", "reader.train=32"
    assert "32 train / 300 valid" in run_cli("preprocess", "--dataset", "demo", *options)[1]
    status, stdout, stderr = run_cli("train", "--epochs", 1, "--modalities", "Audio, text")
    assert status == 0 and "mmkt on text+audio" in stdout and "epoch 1/1" in stderr

    run_directory = "runs/demo-mmkt-1"
    metric_names = ["mae", "corr", "acc2_non0", "f1_non0", "acc2_has0", "f1_has0", "acc5", "acc7"]
    assert list(json.loads(run_cli("evaluate", run_directory, "--json")[1])) == metric_names
    assert run_cli("predict", run_directory, "--text", "")[1].startswith("id,prediction\n1,")
    assert run_cli("predict", run_directory, "--data", "datasets/demo/processed", "--out", "p.csv")[
        :2
    ] == (0, "")
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 301
    assert all(
        name in run_cli("list")[1] for name in ("twitter2019", "kd-msa", "max-ppmi", run_directory)
    )
    assert "best epoch" in run_cli("info", run_directory)[1]


@pytest.mark.parametrize(
    "arguments, expected_message",
    [
        ("preprocess --dataset imdb", "choose from: twitter2019"),
        ("preprocess --dataset demo --config none.yaml", "none.yaml"),
        ("preprocess --dataset demo --set epochs", "KEY=VALUE"),
        ("train --resume", "no run under runs/"),
        ("train --data nowhere", "nowhere does not exist"),
        ("train --data STORE --model bert", "choose from: mmkt"),
        ("train --data STORE --epochs 0", "'epochs' cannot be 0"),
        ("train --data STORE --modalities smell", "subset of text,audio,vision"),
        ("train --data STORE --modalities audio", "needs text"),
        ("train --data STORE --device tpu", "not available"),
        ("train --data STORE --precision fp8", "'precision' cannot be 'fp8'"),
        ("train --data STORE --set model.gama=1", "unknown setting 'model.gama'"),
        ("train --data STORE --set model.heads=7", "do not divide"),
        ("train --data STORE --set model.knowledge_options.x=1", "has no option 'x'"),
        ("train --data STORE --set select_by=f1", "one of: mae"),
        ("train --data STORE --set epochs=[", "not valid YAML"),
        ("train --data STORE --set model={k:,k:}", "the key 'k' twice"),
        ("evaluate STORE", "is not a kgmsa run"),
        ("evaluate RUN --split dev", "unknown split 'dev'"),
        ("predict RUN", "either --text"),
        ("predict RUN --text a --image a.jpg", "cannot extract from an image"),
        ("info .", "is not a kgmsa store"),
    ],
)
def test_user_error_prints_one_line(
    run_cli, arguments, expected_message, demo_store, demo_run, tmp_path
):
    directories = {"STORE": demo_store, "RUN": demo_run}
    status, stdout, stderr = run_cli(
        *(directories.get(argument, argument) for argument in arguments.split())
    )
    assert (status, stdout) == (1, "")
    assert stderr.startswith("error: ") and stderr.count("\n") == 1 and expected_message in stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("error_class", [ConfigError, BadRowsError, OSError])
def test_debug_prints_traceback_with_causes(run_cli, monkeypatch, error_class):
    def raise_chained_error():
        try:
            raise ValueError("root cause")
        except ValueError as exception:
            raise error_class("command failed") from exception

    monkeypatch.setattr(kgmsa, "list", raise_chained_error, raising=False)
    status, stdout, stderr = run_cli("--debug", "list")
    assert (status, stdout) == (1, "")
    assert stderr.startswith("Traceback") and "in raise_chained_error" in stderr
    assert "ValueError: root cause" in stderr and "direct cause" in stderr
    assert stderr.endswith(f"{error_class.__name__}: command failed\n")
    assert run_cli("list") == (1, "", "error: command failed\n")


def test_exception_in_user_code_prints_one_line(run_cli, monkeypatch):
    def raise_with_note():
        error = KeyError("linn")
        error.add_note("the layer\nfailed")
        raise error

    monkeypatch.setattr(kgmsa, "list", raise_with_note, raising=False)
    location = f"test_cli.py:{raise_with_note.__code__.co_firstlineno + 3}"
    hint = "run 'kgmsa --debug ...' for the traceback"
    expected = f"error: KeyError: 'linn' ({location}); the layer failed; {hint}\n"
    assert run_cli("list") == (1, "", expected)
    status, _, stderr = run_cli("--debug", "list")
    assert status == 1 and "in raise_with_note" in stderr and "the layer\nfailed" in stderr


def test_syntax_error_is_located_in_user_module(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "invalid_reader.py").write_text("\nclass Reader(\n")
    status, _, stderr = run_cli("preprocess", "--dataset", "invalid_reader:Reader")
    assert status == 1 and stderr.startswith("error: SyntaxError") and stderr.count("\n") == 1
    assert "(invalid_reader.py:2); cannot import the dataset invalid_reader:Reader" in stderr


def test_working_directory_is_importable_only_after_a_import_path(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert run_cli("list")[0] == 0 and str(tmp_path) not in sys.path
    run_cli("preprocess", "--dataset", "missing_module:Reader")
    assert sys.path[-1] == str(tmp_path)


def test_debug_traceback_includes_origin_of_prefixed_error(run_cli, demo_store):
    status, _, stderr = run_cli("--debug", "compare", "--data", demo_store, "--models", "mmkt,bert")
    assert status == 1 and "registry.py" in stderr and "ConfigError: bert: " in stderr


def test_debug_sets_log_level_for_one_command(run_cli, monkeypatch):
    def get_log_level():
        logger.debug("debug message")
        return logging.getLevelName(logging.getLogger("kgmsa").level)

    monkeypatch.setattr(kgmsa, "list", get_log_level, raising=False)
    assert run_cli("--debug", "list") == (0, "DEBUG\n", "debug message\n")
    assert run_cli("list") == (0, "INFO\n", "")


def test_unencodable_output_is_backslash_escaped(monkeypatch):
    monkeypatch.setattr(kgmsa, "list", lambda: "好 é", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["list"])
    sys.stdout.flush()
    assert buffer.getvalue().strip() == b"\\u597d \xe9"
