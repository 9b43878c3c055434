"""Initialize a run from the finished run that its ``init_from`` setting names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from tokenizers import Tokenizer
from transformers import AutoConfig

from kgmsa.data import GraphBuilder
from kgmsa.data.inputs import ModalityStatistics
from kgmsa.errors import ConfigError
from kgmsa.features.pretrained import (
    NO_REMOTE_CODE,
    clamp_token_count,
    resolve_model_name,
    wrap_huggingface_errors,
)
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models import Model
from kgmsa.models.weight_transfer import NEW, transfer_weights
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.run import Run
from kgmsa.schema import TEXT

#: Precomputed features of equal width count as different if the median column's mean moves by more
#: than this many standard deviations, or its standard deviation changes by more than this factor.
_MAX_DISTRIBUTION_SHIFT = 3.0


@dataclass(frozen=True)
class SourceRun:
    """The finished ``run`` that a new run with ``config`` starts from."""

    run: Run
    config: TrainConfig

    @classmethod
    def open(cls, config: TrainConfig) -> Self | None:
        """Open the run ``config.init_from``, or return ``None`` if that is not set."""
        return cls(Run(config.init_from), config) if config.init_from else None

    @property
    def provides_encoder(self) -> bool:
        """Whether the new run continues with this run's text encoder and tokenizer."""
        source_config = self.run.config
        return (
            TEXT in source_config.modalities
            and TEXT in self.config.modalities
            and resolve_model_name(source_config.encoder.name) == self.config.encoder.name
        )

    @cached_property
    def _model(self) -> Model:
        # allow_code is safe: resolve_config has checked the run's module:Class import paths.
        return self.run.load(allow_code=True).model

    def load_encoder(self) -> TextEncoder | None:
        """Return the trained text encoder, or ``None`` if the new run does not use it."""
        return self._model.sequences.encoder if self.provides_encoder else None

    def load_tokenizer(self, max_tokens: int) -> Tokenizer:
        """Return the run's tokenizer, truncating at ``max_tokens`` or the encoder's limit."""
        with wrap_huggingface_errors(directory := self.run.encoder_directory):
            config = AutoConfig.from_pretrained(directory, local_files_only=True, **NO_REMOTE_CODE)
        tokenizer = Tokenizer.from_str(self.run.builder.tokenizer.to_str())
        tokenizer.enable_truncation(clamp_token_count(max_tokens, config))
        return tokenizer

    def adapt_inputs(
        self, inputs: Mapping[str, ModalityStatistics]
    ) -> dict[str, ModalityStatistics]:
        """Return ``inputs`` with this run's normalization statistics and attribute vocabulary.

        Only the modalities whose features match are replaced.
        """
        return {
            modality: _merge_statistics(self.run.builder.inputs[modality], statistics)
            if self._has_same_features(modality, statistics)
            else statistics
            for modality, statistics in inputs.items()
        }

    def initialize_model(self, model: Model, builder: GraphBuilder) -> dict[str, list[str]]:
        """Copy the applicable weights into ``model``, and return its modules' names by status."""
        changed_modalities = [] if self.provides_encoder else [TEXT]
        changed_modalities += [
            modality
            for modality, statistics in builder.inputs.items()
            if not self._has_same_features(modality, statistics)
        ]
        vocabularies = self.run.builder.linker.vocabulary, builder.linker.vocabulary
        module_names_by_status = transfer_weights(
            self._model, model, changed_modalities, *vocabularies
        )
        if set(module_names_by_status) <= {NEW}:
            raise ConfigError(
                f"no weight of init_from={self.run.path} matches the new model; use that run's "
                f"model ({self.run.config.model_name}), encoder or modalities, or remove init_from"
            )
        return module_names_by_status

    def _has_same_features(self, modality: str, new: ModalityStatistics) -> bool:
        old = self.run.builder.inputs.get(modality)
        if old is None or old.width != new.width:
            return False
        if old.recipe or new.recipe:
            return old.includes_recipe_of(new) or new.includes_recipe_of(old)
        return _have_similar_distributions(old, new)


def _have_similar_distributions(old: ModalityStatistics, new: ModalityStatistics) -> bool:
    means, inverse_stds = np.array([old.mean, new.mean]), np.array([old.scale, new.scale])
    is_varying = inverse_stds.all(axis=0)
    if not is_varying.any():
        return True
    means, inverse_stds = means[:, is_varying], inverse_stds[:, is_varying]
    shifts = (
        np.abs(means[1] - means[0]) * inverse_stds[0],
        inverse_stds.max(axis=0) / inverse_stds.min(axis=0),
    )
    return bool(np.median(shifts, axis=1).max() <= _MAX_DISTRIBUTION_SHIFT)


def _merge_statistics(old: ModalityStatistics, new: ModalityStatistics) -> ModalityStatistics:
    # A column that was constant has scale 0, which would zero it in the new run too.
    is_fitted = np.array(old.scale) > 0
    return replace(
        new,
        mean=np.where(is_fitted, old.mean, new.mean).tolist(),
        scale=np.where(is_fitted, old.scale, new.scale).tolist(),
        words=list(dict.fromkeys([*old.words, *new.words])),
    )
