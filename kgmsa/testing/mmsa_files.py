"""Generated pickles in MMSA's format, with each corpus's real shapes and a synthetic signal."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kgmsa.datasets.video.conventions import LABEL_SUFFIXES, format_clip_id
from kgmsa.errors import ConfigError
from kgmsa.schema import AUDIO, SPLITS, VISION


@dataclass(frozen=True)
class _ModalitySpec:
    """The padded length, feature size and frames per second of one modality."""

    max_frames: int
    width: int
    frame_rate: float


@dataclass(frozen=True)
class _CorpusSpec:
    """The array shapes and mean clip duration of one corpus."""

    audio: _ModalitySpec
    vision: _ModalitySpec
    mean_seconds: float
    max_tokens: int = 50
    is_sims: bool = False


_CORPUS_SPECS = {
    "mosi": _CorpusSpec(_ModalitySpec(375, 5, 12.5), _ModalitySpec(500, 20, 15), 3.9),
    "mosei": _CorpusSpec(_ModalitySpec(500, 74, 20), _ModalitySpec(500, 35, 15), 7.0),
    "sims": _CorpusSpec(
        _ModalitySpec(400, 33, 43), _ModalitySpec(55, 709, 10), 3.6, max_tokens=39, is_sims=True
    ),
    "simsv2": _CorpusSpec(
        _ModalitySpec(925, 25, 43), _ModalitySpec(232, 177, 10), 3.6, is_sims=True
    ),
}
_ENGLISH = ("the", "we", "then", "it", "was", "on", "a", "table", "street", "door", "monday", "of")
_CHINESE = ("我们", "今天", "这个", "那里", "桌子", "然后", "下午", "门口", "他们", "走到", "街道")
_WORDS_PER_SECOND = 3
_TEXT_WIDTH = 768
#: The sigma of the log-normal distribution of clip durations.
_DURATION_SIGMA = 0.5
#: Every n-th clip of a split, starting at index 0, has the maximum length and non-finite values.
_EDGE_CASE_INTERVAL = 200


def write_mmsa_file(
    path: str | Path,
    corpus: str,
    sizes: tuple[int, int, int],
    signal: Literal["audio", "vision"] | None,
    seed: int = 0,
    aligned: bool = False,
    full: bool = False,
) -> Path:
    """Write a generated corpus in MMSA's pickle format. Its text is independent of the label.

    Args:
        path: The output file.
        corpus: The corpus whose shapes, clip lengths and label range to imitate: ``mosi``,
            ``mosei``, ``sims`` or ``simsv2``.
        sizes: The number of train, valid and test clips.
        signal: The only modality that encodes the label, as a shift of a quarter of its columns
            under unit noise. In the SIMS corpora, that modality's unimodal label equals the
            overall label, and the others are 0. With ``None``, no modality encodes the label.
        seed: The random seed. The same seed produces the same file.
        aligned: Write one frame per token and no length fields, as in ``aligned_50.pkl``.
        full: Also write the unused BERT states, which account for much of a real file's size.

    Returns:
        The path of the file.

    Raises:
        ConfigError: If ``corpus`` or ``signal`` is not one of the supported values.
    """
    if corpus not in _CORPUS_SPECS or signal not in (AUDIO, VISION, None):
        raise ConfigError(
            f"cannot generate corpus={corpus!r} with signal={signal!r}; corpus must be one of "
            f"{', '.join(_CORPUS_SPECS)}, and signal must be 'audio', 'vision' or None"
        )
    generator = _SplitGenerator(_CORPUS_SPECS[corpus], signal, aligned, np.random.default_rng(seed))
    splits = {
        name: generator.generate_split(name, clip_count)
        for name, clip_count in zip(SPLITS, sizes, strict=True)
    }
    if full:
        for split_data in splits.values():
            shape = (len(split_data["id"]), generator.corpus_spec.max_tokens, _TEXT_WIDTH)
            split_data["text"] = generator.rng.random(shape, np.float32)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pickle.dump(splits, file, protocol=4)
    return path


class _SplitGenerator:
    """Generates splits with the same offset, scale and label shift for each feature column."""

    def __init__(
        self, corpus_spec: _CorpusSpec, signal: str | None, aligned: bool, rng: np.random.Generator
    ) -> None:
        self.corpus_spec, self.signal, self.aligned, self.rng = corpus_spec, signal, aligned, rng
        self.modality_specs = {AUDIO: corpus_spec.audio, VISION: corpus_spec.vision}
        self.column_parameters = {
            modality: self._sample_column_parameters(modality) for modality in self.modality_specs
        }
        self.max_label, self.label_steps = (1, 5) if corpus_spec.is_sims else (3, 15)

    def generate_split(self, name: str, clip_count: int) -> dict[str, Any]:
        seconds = self._sample_durations(clip_count)
        steps = self.rng.integers(-self.label_steps, self.label_steps + 1, clip_count)
        labels = steps * self.max_label / self.label_steps
        max_tokens = self.corpus_spec.max_tokens
        word_counts = np.ceil(seconds * _WORDS_PER_SECOND).clip(max=max_tokens - 2).astype(int)
        text_bert = np.zeros((clip_count, 3, max_tokens), np.int64)
        text_bert[:, 1] = np.arange(max_tokens) < word_counts[:, None] + 2  # [CLS] and [SEP]
        split_data: dict[str, Any] = {
            "id": [
                format_clip_id(f"generated_{name}_{row // 10}", row % 10 + 1)
                for row in range(clip_count)
            ],
            "raw_text": np.array([self._generate_text(count) for count in word_counts], str),
            "text_bert": text_bert,
            "regression_labels": labels,
        }
        for modality, modality_spec in self.modality_specs.items():
            if self.aligned:
                padded_length, lengths = max_tokens, word_counts + 2
            else:
                padded_length = modality_spec.max_frames
                lengths = (
                    np.ceil(seconds * modality_spec.frame_rate).clip(max=padded_length).astype(int)
                )
                split_data[f"{modality}_lengths"] = lengths.tolist()
            split_data[modality] = self._generate_features(modality, padded_length, lengths, labels)
        if self.corpus_spec.is_sims:
            for modality, suffix in LABEL_SUFFIXES.items():
                split_data[f"regression_labels{suffix}"] = np.where(
                    modality == self.signal, labels, 0.0
                )
        return split_data

    def _sample_column_parameters(self, modality: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each column's offset, its scale, and its shift at the maximum label."""
        width = self.modality_specs[modality].width
        is_shifted = self.rng.permutation(width) < np.ceil(width / 4)
        shifts = self.rng.choice([-1.5, 1.5], width) * is_shifted * (modality == self.signal)
        scales = 10 ** self.rng.uniform(-1, 2, width)
        return self.rng.normal(0, 3, width) * scales, scales, shifts

    def _sample_durations(self, clip_count: int) -> np.ndarray:
        log_mean = np.log(self.corpus_spec.mean_seconds) - _DURATION_SIGMA**2 / 2
        seconds = self.rng.lognormal(log_mean, _DURATION_SIGMA, clip_count)
        seconds[::_EDGE_CASE_INTERVAL] = max(
            modality_spec.max_frames / modality_spec.frame_rate
            for modality_spec in self.modality_specs.values()
        )
        return seconds

    def _generate_text(self, word_count: int) -> str:
        if self.corpus_spec.is_sims:
            return "".join(self.rng.choice(_CHINESE, (word_count + 1) // 2))
        return " ".join(self.rng.choice(_ENGLISH, word_count))

    def _generate_features(
        self, modality: str, padded_length: int, lengths: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        offsets, scales, shifts = self.column_parameters[modality]
        features = np.zeros((len(labels), padded_length, len(scales)), np.float32)
        for clip, length, label in zip(features, lengths, labels, strict=True):
            noise = self.rng.standard_normal((length, len(scales)))
            clip[:length] = offsets + scales * (noise + shifts * label / self.max_label)
        features[::_EDGE_CASE_INTERVAL, 0, :2] = -np.inf, np.nan
        return features
