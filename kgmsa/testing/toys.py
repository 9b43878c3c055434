"""Small generated graphs and models, built in memory."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kgmsa.data import GraphBuilder, GraphDataset
from kgmsa.data.collector import SampleCollector
from kgmsa.data.dataset import Transform
from kgmsa.data.inputs import fit_modality_statistics
from kgmsa.data.word_linker import WordLinker
from kgmsa.datasets.demo import Demo, DemoOptions
from kgmsa.features.pretrained import load_tokenizer
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.knowledge import Exclusions, KnowledgeConfig, Lexicon
from kgmsa.knowledge.cleaning import CleaningConfig
from kgmsa.models import Model
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.model_factory import ModelWithTransforms
from kgmsa.runs.object_settings import serialize_model_setting, serialize_objects
from kgmsa.schema import MODALITIES, TEXT, Record, Task
from kgmsa.settings import parse_settings
from kgmsa.testing.encoder import write_tiny_encoder

#: Synthetic polarity values for some of the ``demo`` corpus's words.
TOY_LEXICON = {
    **dict.fromkeys(["horrible", "terrible", "awful"], -0.9),
    **dict.fromkeys(["bad", "annoying", "dull"], -0.5),
    **dict.fromkeys(["decent", "fine", "good", "believe me"], 0.3),
    **dict.fromkeys(["wonderful", "fantastic", "superb"], 0.9),
}


def toy_records() -> list[Record]:
    """Generate a few ``demo`` samples, followed by edge cases that every model must handle.

    Returns:
        The records. The edge cases include an empty text, a long clip and non-finite features.
    """
    frame = np.ones((1, 12), np.float32)
    return [
        *Demo(DemoOptions(train=12, valid=1, test=1)).read(Path()).records,
        Record("one word, one frame", "good", label=1, audio=frame),
        Record("long", "awful " * 60, label=-1, audio=np.arange(1, 301)[:, None] * frame / 300),
        Record("no match", "zzz qqq", label=0, vision=np.full((3, 16), 1000.0)),
        Record("emoji only", "🙂", label=1, audio=frame * -np.inf),
        Record("empty", "", label=0),
    ]


@cache
def _get_encoder_directory() -> tempfile.TemporaryDirectory:
    directory = tempfile.TemporaryDirectory()
    write_tiny_encoder(directory.name)
    return directory


@cache
def _load_encoder() -> TextEncoder:
    """Return the encoder to copy for each model. A copy is much faster than loading it again."""
    return TextEncoder.pretrained(_get_encoder_directory().name)


@cache
def get_toy_builder() -> GraphBuilder:
    """Return a graph builder fitted on :func:`toy_records`, with a tiny tokenizer and lexicon."""
    samples, lexicon = SampleCollector().collect(toy_records()), Lexicon("toy", "toy", TOY_LEXICON)
    knowledge = KnowledgeConfig(stem=False, smoothing=0)
    linker = WordLinker("en", CleaningConfig(), knowledge, Exclusions(), lexicon)
    linker = linker.fit(
        linker.match_words(samples.texts.to_strings()), samples.get_split_indices("train")
    )
    tokenizer = load_tokenizer(_get_encoder_directory().name, max_tokens=128)
    return GraphBuilder(linker, tokenizer, fit_modality_statistics(samples, None))


def toy_graphs(
    records: Iterable[Record] | None = None, transform: Transform | None = None
) -> GraphDataset:
    """Build a graph dataset in memory.

    Args:
        records: Records with 12 audio and 16 vision features; by default :func:`toy_records`.
        transform: A transform to apply to each graph.

    Returns:
        A dataset with one graph for each record.
    """
    samples, builder = SampleCollector().collect(records or toy_records()), get_toy_builder()
    return GraphDataset(samples, builder.tables(samples), builder.inputs, transform=transform)


def create_toy_model_with_transforms(
    name: str | type[Model] = "mmkt",
    settings: Mapping[str, Any] | None = None,
    modalities: Sequence[str] = MODALITIES,
    task: Task | None = None,
    seed: int = 0,
    transforms: Sequence[str | dict[str, Any] | type | Transform] = (),
) -> ModelWithTransforms:
    """Return an untrained model in evaluation mode, and the transform for its toy graphs."""
    directory, builder = _get_encoder_directory().name, get_toy_builder()
    model_settings = {**(settings or {}), "name": serialize_model_setting("name", name)}
    user_config = {"model": model_settings, "encoder": {"name": directory}}
    config = parse_settings(
        TrainConfig,
        user_config | {"modalities": modalities} | serialize_objects({"transforms": transforms}),
    )
    inputs = {name: statistics for name, statistics in builder.inputs.items() if name in modalities}
    encoder = deepcopy(_load_encoder()) if TEXT in modalities else None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model_with_transforms = ModelWithTransforms.build(
            config, task or Task(), replace(builder, inputs=inputs), encoder
        )
    model_with_transforms.model.eval()
    return model_with_transforms


def toy_model(
    name: str | type[Model] = "mmkt",
    settings: Mapping[str, Any] | None = None,
    modalities: Sequence[str] = MODALITIES,
    task: Task | None = None,
) -> Model:
    """Create an untrained model for :func:`toy_graphs`, with a tiny text encoder.

    Args:
        name: The model name, as passed to ``--model``, or a subclass of
            :class:`~kgmsa.models.Model`.
        settings: The ``model.*`` settings.
        modalities: The modalities to enable.
        task: The prediction task; by default regression.

    Returns:
        The model, in evaluation mode.
    """
    return create_toy_model_with_transforms(name, settings, modalities, task).model
