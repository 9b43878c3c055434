"""Parse, without running them, the commands that appear in the docs."""

import re
from pathlib import Path

import pytest
import typer

from kgmsa.cli import app
from tests.docs.shell import parse_commands

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("datasets/*/README.md")]
_FENCE = re.compile(r"^ *```(\S*).*?\n(.*?)^ *```", re.M | re.S)


def extract_commands(markdown):
    shell_languages = ("sh", "bash", "shell", "console")
    scripts = [body for language, body in _FENCE.findall(markdown) if language in shell_languages]
    spans = re.findall(r"`([^`]+)`", _FENCE.sub("", markdown))
    lines = [line for script in scripts for line in script.replace("\\\n", " ").splitlines()]
    lines += [" ".join(span.split()) for span in spans]
    commands = (tokens for line in lines if "kgmsa " in line for tokens in parse_commands(line))
    return [tokens[1:] for tokens in commands if Path(tokens[0]).name == "kgmsa" and tokens[1:]]


def get_parse_error(arguments):
    """Validate the subcommand, options and argument count. Values may be placeholders."""
    command = typer.main.get_command(app)
    if not arguments[0].startswith("-"):
        command, arguments = command.commands.get(arguments[0]), arguments[1:]
    if command is None:
        return "unknown subcommand"
    try:
        extra_arguments = command.make_parser(typer.Context(command)).parse_args(list(arguments))[1]
    except Exception as error:  # typer keeps its parser's exceptions private
        return str(error)
    return f"unexpected {extra_arguments}" if extra_arguments else None


def test_inline_commands_parse():
    commands = [
        (page, tokens) for page in PAGES for tokens in extract_commands(page.read_text("utf-8"))
    ]
    assert len(commands) > 20
    errors = [
        (str(page.relative_to(ROOT)), tokens, get_parse_error(tokens)) for page, tokens in commands
    ]
    assert [entry for entry in errors if entry[2]] == []


@pytest.mark.parametrize(
    "markdown",
    [
        "Run `kgmsa fit`.",
        "Run `kgmsa train\n--epoch 3`.",
        "```sh\nkgmsa evaluate run \\\n  other-run | cat\n```",
        "```bash\nfor seed in 0 1; do kgmsa train --seed; done\n```",
    ],
)
def test_invalid_command_is_detected(markdown):
    (arguments,) = extract_commands(markdown)
    assert get_parse_error(arguments)
