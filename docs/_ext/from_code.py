"""Generate Markdown from the code, for pages to include as ``{{ name }}`` substitutions."""

import dataclasses
import inspect
import json
import re
from typing import Annotated, Literal, get_args, get_origin

import typer
from sphinx.ext.napoleon import GoogleDocstring

from kgmsa.cli import app
from kgmsa.data import collector, inputs
from kgmsa.datasets.table import labels
from kgmsa.features import clips, images
from kgmsa.pipeline.preprocessing import PreprocessConfig
from kgmsa.registry import MODELS, READERS
from kgmsa.runs.config import TrainConfig
from kgmsa.settings import flatten_settings
from kgmsa.utils.tables import formats


def substitutions():
    options = {name: _format_settings(READERS[name].Options, "reader.") for name in READERS}
    return {
        "commands": "\n\n".join(_format_commands()),
        "preprocess_settings": _format_settings(PreprocessConfig),
        "train_settings": _format_settings(TrainConfig),
        "model_settings": _format_sections(
            {m: _format_settings(MODELS[m].Config, "model.") for m in MODELS}
        ),
        "reader_settings": _format_sections(options),
        "reader_defaults": _format_table(
            ["Corpus", "Settings"], map(_format_reader_defaults, READERS)
        ),
        "max_characters": f"{collector.MAX_CHARACTERS:,}",
        "max_frames": f"{collector.MAX_FRAMES:,}",
        "max_tokens": PreprocessConfig().max_tokens,
        "max_pixels": f"{images.MAX_PIXELS:,}",
        "max_aspect": images.MAX_ASPECT_RATIO,
        "max_seconds": clips.MAX_SECONDS,
        "max_table_gigabytes": f"{formats.MAX_BYTES / 1e9:g}",
        "max_classes": f"{labels.MAX_CLASSES:,}",
        "most_codes": labels.MAX_CODES,
        "max_deviations": f"{inputs.MAX_Z_SCORE:g}",
    }


def _format_commands():
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command)
        usage = " ".join(["kgmsa", name, *command.collect_usage_pieces(context)])
        records = filter(None, (option.get_help_record(context) for option in command.params))
        rows = [(f"`{flags}`", _quote_options(text)) for flags, text in records]
        yield f"## {name}\n\n{_quote_options(command.help)}\n\n```text\n{usage}\n```"
        yield _format_table(["Argument", "Meaning"], rows)


def _quote_options(text):
    return re.sub(r"--[\w-]+", r"`\g<0>`", text)


def _format_settings(cls, prefix=""):
    return _format_table(["Setting", "Default", "Meaning"], _iterate_setting_rows(cls, prefix))


def _iterate_setting_rows(cls, prefix):
    descriptions = _parse_descriptions(cls)
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            yield from _iterate_setting_rows(field.type, f"{prefix}{field.name}.")
            continue
        default = field.default_factory() if callable(field.default_factory) else field.default
        description = descriptions.get(field.name) or cls.__doc__.partition("\n")[0]
        choices = list(map(_format_value, _get_choices(field.type)))
        if not all(choice in description for choice in choices):
            description += f" Choices: {', '.join(choices)}."
        default_text = "" if default is dataclasses.MISSING else _format_value(default)
        yield f"`{prefix}{field.name}`", default_text, description


def _get_choices(annotation):
    if get_origin(annotation) is Annotated:
        return _get_choices(get_args(annotation)[0])
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def _parse_descriptions(cls):
    """Return the ``Args`` of a class and its bases, with their roles in MyST syntax."""
    docstrings = (inspect.getdoc(base) or "" for base in reversed(cls.__mro__))
    text = "\n".join(str(GoogleDocstring(docstring)) for docstring in docstrings)
    text = re.sub(r":(\w+):`", r"{\1}`", re.sub(r"\n +", " ", text))
    return dict(re.findall(r"^:param (\w+): (.*)", text, re.M))


def _format_reader_defaults(name):
    settings = flatten_settings(READERS[name].defaults)
    return f"`{name}`", "<br>".join(f"`{key}`: {_format_value(value)}" for key, value in settings)


def _format_value(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _format_sections(tables):
    return "\n\n".join(f"### {name}\n\n{table}" for name, table in tables.items() if table)


def _format_table(header, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join([" | ".join(header), "|---" * len(header), *lines]) if lines else ""
