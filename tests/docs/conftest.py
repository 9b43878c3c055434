import shutil
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from kgmsa.datasets.demo import Demo
from kgmsa.datasets.twitter2019 import Twitter2019
from kgmsa.datasets.video.corpora import Mosi
from kgmsa.presets import load_preset
from kgmsa.runs import configuration
from kgmsa.settings import merge_settings
from tests import media

DOCS = Path(__file__).parents[2] / "docs"
_ENCODERS = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
#: Narrower and shallower than the defaults, with every layer type.
_SMALL_MODELS = {
    "mmkt": {"channels": 16, "heads": 2, "scales": 2},
    "kd-msa": {"channels": 16, "heads": 2, "layers": 1, "kan_channels": 8, "fusion_channels": 16},
}
_TWEETS = [
    ("lovely gridlock again # blessed", 1, "cars road"),
    ("what a wonderful view from the hill", 0, "sky tree"),
    ("so glad that it 's monday emoji_7", 1, "desk cup"),
    ("<user> thanks for the good advice", 0, "book desk"),
]


@pytest.fixture
def docs_directory(tmp_path, monkeypatch, encoder, toy_knowledge, cached_text_encoder):
    """Change to a temporary directory with the docs' example files, and reduce their workload.

    Directories named after the Hub encoders contain a tiny encoder. The lexicon is a toy, ``demo``
    has 20 samples, Twitter2019 has 12 synthetic tweets, and the presets train small models for
    one epoch in float32. A study neither renders its plot nor collects garbage after each run.
    """
    example_files = [*DOCS.glob("examples/*.*"), *DOCS.glob("snippets/*.*")]
    for file in example_files:
        shutil.copy(file, tmp_path)
    for name in _ENCODERS:
        shutil.copytree(encoder, tmp_path / name)
    _write_tweets(tmp_path / "datasets/twitter2019/raw")

    small_splits = {"reader": {"train": 12, "valid": 4, "test": 4}}
    monkeypatch.setattr(
        Demo, "defaults", merge_settings(Demo.defaults, toy_knowledge, small_splits)
    )
    monkeypatch.setattr(
        Twitter2019, "defaults", merge_settings(Twitter2019.defaults, toy_knowledge)
    )
    monkeypatch.setattr(configuration, "load_preset", _load_small_preset)
    monkeypatch.setattr("kgmsa.experiments.plot.save_png", lambda figure, path: path.touch())
    monkeypatch.setattr("kgmsa.experiments.tasks.gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


@pytest.fixture
def raw_mosi_files(docs_directory, monkeypatch, encoder, toy_knowledge):
    """Write six generated clips in CMU's layout, ``new.mp4``, and tiny networks."""
    rows = ["video_id,clip_id,text,label,mode"]
    for index, split in enumerate(["train", "valid", "test"] * 2):
        path = docs_directory / f"MOSI/Raw/Video/Segmented/v_{index}.mp4"
        media.write_video(path, [40 * index] * 4, wave=media.generate_tone(200 + 300 * index))
        rows.append(f"v,{index},GOOD {index},{index - 3},{split}")
    (docs_directory / "MOSI/label.csv").write_text("\n".join(rows))
    media.write_video(docs_directory / "new.mp4", wave=media.generate_tone())
    media.write_tiny_whisper(docs_directory / "openai/whisper-base")
    image_model = media.write_tiny_resnet(docs_directory / "resnet")
    networks = {"encoder": str(encoder), "images.model": str(image_model)}
    monkeypatch.setattr(Mosi, "defaults", merge_settings(Mosi.defaults, toy_knowledge, networks))


@cache
def _load_small_preset(model, *arguments):
    overrides = {"epochs": 1, "precision": "fp32", "model": _SMALL_MODELS.get(model, {})}
    return merge_settings(load_preset(model, *arguments), overrides)


def _write_tweets(raw):
    files = {"extract/extract_all": []}
    for split in "train", "valid2", "test2":
        for index, (text, label, words) in enumerate(_TWEETS):
            labels = [label] if split == "train" else [label, label]
            files.setdefault(f"text/{split}.txt", []).append([f"{split}{index}", text, *labels])
            files["extract/extract_all"].append([f"{split}{index}", *words.split()])
    for name, rows in files.items():
        (raw / name).parent.mkdir(parents=True, exist_ok=True)
        (raw / name).write_text("".join(f"{row}\n" for row in rows))
