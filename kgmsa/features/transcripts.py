"""Transcribe speech with Whisper."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kgmsa.errors import ConfigError
from kgmsa.features.base import FeatureExtractor
from kgmsa.features.clips import read_audio, require_media_extra
from kgmsa.features.networks import compute_network_hash, save_network, use_float32_inference
from kgmsa.features.pretrained import NO_REMOTE_CODE, wrap_huggingface_errors
from kgmsa.settings import settings

_BATCH_SIZE = 8


@settings
class TranscriptConfig:
    """The transcription settings for clips without text.

    Args:
        model: The name or directory of a Whisper model, such as ``openai/whisper-small``.
            If unset, nothing is transcribed.
        language: The code of the spoken language. Defaults to the language of the dataset.
    """

    model: str | None = None
    language: str | None = None


class TranscriptExtractor(FeatureExtractor):
    """Transcribes each clip to a zero-dimensional string array.

    Args:
        source: The model name or directory.
        language: The code of the spoken language.
        device: The device to run the model on.
    """

    uses_model = True

    def __init__(self, source: str | Path, language: str, device: torch.device) -> None:
        self._source, self._language, self._device = source, language, device

    def prepare(self, paths: Sequence[Path]) -> None:
        """Load the model, and check that it supports the language."""
        require_media_extra()
        self._generation_options  # noqa: B018

    @cached_property
    def cache_key(self) -> Any:
        """The model's hash and the generation options."""
        return compute_network_hash(
            self._model, self._processor.feature_extractor
        ), self._generation_options

    def save(self, directory: Path) -> None:
        """Write the model and its processor to ``directory``."""
        save_network(directory, self._model, self._processor)

    def read(self, path: Path) -> np.ndarray:
        """Return the mono waveform at the model's sample rate."""
        return read_audio(path, self._processor.feature_extractor.sampling_rate)

    def encode_batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Return the transcript of each waveform; empty for silence."""
        # Whisper hallucinates text for silence.
        non_silent_indices = [index for index, waveform in enumerate(inputs) if waveform.any()]
        window_length = self._processor.feature_extractor.n_samples
        short_indices = [
            index for index in non_silent_indices if len(inputs[index]) <= window_length
        ]
        # A long clip is a separate batch, because it would change padding and decoding.
        batches = [[index] for index in non_silent_indices if index not in short_indices]
        batches += [
            short_indices[start : start + _BATCH_SIZE]
            for start in range(0, len(short_indices), _BATCH_SIZE)
        ]
        texts: dict[int, str] = {}
        for batch in batches:
            transcripts = self._transcribe(
                [inputs[index] for index in batch], batch[0] not in short_indices
            )
            texts.update(zip(batch, transcripts, strict=True))
        return [np.array(" ".join(texts.get(index, "").split())) for index in range(len(inputs))]

    def _transcribe(self, waveforms: list[np.ndarray], is_long: bool) -> list[str]:
        extractor = self._processor.feature_extractor
        with wrap_huggingface_errors(self._source), use_float32_inference():
            inputs = extractor(
                waveforms,
                sampling_rate=extractor.sampling_rate,
                padding="longest" if is_long else "max_length",
                truncation=False,
                return_attention_mask=True,
                return_tensors="pt",
            ).to(self._device)
            tokens = self._model.generate(
                **inputs, **self._generation_options, return_timestamps=is_long
            )
            return self._processor.batch_decode(tokens, skip_special_tokens=True)

    @cached_property
    def _generation_options(self) -> dict[str, str]:
        language_ids = getattr(self._model.generation_config, "lang_to_id", None) or {"<|en|>": 0}
        if f"<|{self._language}|>" not in language_ids:
            raise ConfigError(f"{self._source} does not support the language {self._language!r}")
        return {"language": self._language, "task": "transcribe"} if len(language_ids) > 1 else {}

    @cached_property
    def _processor(self) -> Any:
        from transformers import WhisperProcessor

        with wrap_huggingface_errors(self._source):
            return WhisperProcessor.from_pretrained(self._source, **NO_REMOTE_CODE)

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoConfig, WhisperForConditionalGeneration

        with wrap_huggingface_errors(self._source):
            if AutoConfig.from_pretrained(self._source, **NO_REMOTE_CODE).model_type != "whisper":
                raise ConfigError(f"{self._source} is not a Whisper model")
            network = WhisperForConditionalGeneration.from_pretrained(
                self._source, dtype="float32", attn_implementation="sdpa", **NO_REMOTE_CODE
            )
        return network.to(self._device)
