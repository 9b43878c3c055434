"""A synthetic corpus in which one dominant modality determines each sample's label."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from kgmsa.datasets.reader import Reader
from kgmsa.schema import AUDIO, MODALITIES, SPLITS, TEXT, VISION, Corpus, Record, Task
from kgmsa.settings import Count, Seed, settings

_OPINIONS = {
    -3: ["horrible", "terrible", "awful"],
    -2: ["bad", "annoying", "unpleasant"],
    -1: ["dull", "mediocre", "bland"],
    0: ["long", "recent", "as expected"],
    1: ["decent", "fine", "okay"],
    2: ["good", "enjoyable", "pleasant"],
    3: ["wonderful", "fantastic", "superb"],
}
_SUBJECTS = ["the film", "the meal", "the hotel", "the concert", "the book", "the trip"]
_DOMINANT_CUES = ["honestly", "believe me", "in my own view"]
_DISTRACTOR_CUES = ["they say", "someone wrote that", "according to the poster"]
_FILLER_PHRASES = [
    "last week",
    "on a tuesday",
    "with my neighbour",
    "after work",
    "in the old town",
]
#: Each modality's feature count and range of frame counts.
_SHAPES = {AUDIO: (12, (4, 40)), VISION: (16, (2, 24))}
_MISSING_PROBABILITY, _DISTRACTOR_PROBABILITY = 0.15, 0.5


@settings
class DemoOptions:
    """The ``reader.*`` settings of the demo corpus.

    Args:
        train: The number of training samples.
        valid: The number of validation samples.
        test: The number of test samples.
        seed: The seed of the random number generator.
    """

    train: Count = 1600
    valid: Count = 300
    test: Count = 300
    seed: Seed = 0


class Demo(Reader):
    """Generated text, audio and vision; a cue marks the one modality that sets the score.

    Each id ends in the name of that modality. Ids are not model inputs.
    """

    Options = DemoOptions
    defaults: ClassVar = {"encoder": "sentence-transformers/all-MiniLM-L6-v2"}

    def read(self, raw: Path) -> Corpus:
        """Generate the corpus; ``raw`` is ignored."""
        note = "generated data: its scores are not representative of real corpora"
        return Corpus(Task(scale="mosi"), self._generate_records(), notes=[note])

    def _generate_records(self) -> Iterator[Record]:
        for split_index, split in enumerate(SPLITS):
            rng = np.random.default_rng([self.options.seed, split_index])
            for index in range(getattr(self.options, split)):
                yield _generate_record(f"{split}-{index:05}", split, rng)


def _generate_record(id_prefix: str, split: str, rng: np.random.Generator) -> Record:
    dominant_modality = str(rng.choice(MODALITIES))
    level = int(rng.choice([-3, -2, -1, 1, 2, 3]))
    levels = {
        modality: int(rng.integers(-3, 4)) if rng.random() < _DISTRACTOR_PROBABILITY else 0
        for modality in MODALITIES
    } | {dominant_modality: level}
    frames = {
        modality: _generate_frames(modality, levels[modality], modality == dominant_modality, rng)
        for modality in _SHAPES
        if modality == dominant_modality or rng.random() > _MISSING_PROBABILITY
    }
    return Record(
        id=f"{id_prefix}-{dominant_modality}",
        text=_generate_text(levels[TEXT], dominant_modality == TEXT, rng),
        split=split,
        label=round(float(np.clip(level + rng.normal(0, 0.15), -3, 3)), 2),
        audio=frames.get(AUDIO),
        vision=frames.get(VISION),
    )


def _generate_text(level: int, is_dominant: bool, rng: np.random.Generator) -> str:
    cue = rng.choice(_DOMINANT_CUES if is_dominant else _DISTRACTOR_CUES)
    opinion = f"{rng.choice(_SUBJECTS)} was {rng.choice(_OPINIONS[level])}"
    return " ".join([cue, opinion, *rng.choice(_FILLER_PHRASES, rng.integers(0, 4), replace=False)])


def _generate_frames(
    modality: str, level: int, is_dominant: bool, rng: np.random.Generator
) -> np.ndarray:
    feature_count, length_range = _SHAPES[modality]
    frames = rng.normal(size=(rng.integers(*length_range), feature_count))
    frames[:, :2] += 2.0 * is_dominant
    frames[:, 2:6] += 0.8 * level
    return frames.astype(np.float32)


def get_vocabulary() -> list[str]:
    """Return every word that the generated texts use."""
    opinions = [word for words in _OPINIONS.values() for word in words]
    phrases = ["was", *opinions, *_SUBJECTS, *_DOMINANT_CUES, *_DISTRACTOR_CUES, *_FILLER_PHRASES]
    return sorted(set(" ".join(phrases).split()))
