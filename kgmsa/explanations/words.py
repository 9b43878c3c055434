"""Word attributions by occlusion."""

import numpy as np
import pandas as pd
from scipy.special import logit

from kgmsa.explanations.sample import Sample, split_segments
from kgmsa.knowledge.words import compute_concept_key
from kgmsa.schema import TOKEN, TOKEN_TO_WORD, WORD

#: The maximum total token count of a sample's occluded variants, and the number of audio or vision
#: frames that count as one token.
_MAX_TOTAL_TOKENS, _FRAMES_PER_TOKEN = 8192, 8
_MIN_VARIANTS = 4
#: Variants are truncated to this word count, which far exceeds an encoder's token limit.
_MAX_WORDS = 1024


def word_attributions(sample: Sample, class_index: int | None = None) -> pd.DataFrame:
    """Delete each word in turn, and measure the decrease in the prediction.

    Args:
        sample: The sample and its predictor.
        class_index: The class to explain; by default the most probable predicted one.

    Returns:
        One row for each word node: ``word``, its ``start`` and ``end`` in the cleaned text,
        its ``lexicon`` value or NaN, and its ``attribution``. The attribution is in units of the
        regression output, or of the predicted class's log-odds; it is NaN beyond the encoder's
        token limit. In a very long sample, adjacent words are deleted together and their
        attribution is divided equally; such words have the same ``group``. If the run reads a
        target or context, ``segment`` names the text that each word and its offsets belong to.
    """
    get_lexicon_value = sample.predictor.run.builder.linker.matcher.value
    attribution, group_ids = np.full(len(sample.words), np.nan), np.arange(len(sample.words))
    if groups := _group_words(sample):
        end = sample.spans[_MAX_WORDS, 0] if len(sample.words) > _MAX_WORDS else None
        baseline, *occluded_values = _compute_attribution_target(
            sample, sample.scores_without([[], *groups], end), class_index
        )
        for word_indices, occluded in zip(groups, occluded_values, strict=True):
            attribution[word_indices] = (baseline - occluded) / len(word_indices)
            group_ids[word_indices] = word_indices[0]
    table = pd.DataFrame(
        {
            "word": sample.words,
            "start": sample.spans[:, 0],
            "end": sample.spans[:, 1],
            "lexicon": np.array(
                [get_lexicon_value(compute_concept_key(word)) for word in sample.words], float
            ),
            "attribution": attribution,
            "group": group_ids,
        }
    )
    if "segment" in sample.batch[WORD]:
        text_offsets = np.cumsum([0, *(len(text) + 1 for text in split_segments(sample.text))])
        word_offsets = text_offsets[sample.batch[WORD].segment.cpu().numpy()]
        table[["start", "end"]] -= word_offsets[:, None]
        table["segment"] = sample.get_segment_names(WORD)
    return table


def _group_words(sample: Sample) -> list[np.ndarray]:
    encoded_words = sample.batch[TOKEN_TO_WORD].edge_index[1].unique().cpu().numpy()[:_MAX_WORDS]
    frame_count = sum(sample.batch[name].num_nodes for name in sample.predictor.run.builder.inputs)
    tokens_per_variant = 1 + sample.batch[TOKEN].num_nodes + frame_count // _FRAMES_PER_TOKEN
    variant_count = min(
        len(encoded_words), max(_MIN_VARIANTS, _MAX_TOTAL_TOKENS // tokens_per_variant)
    )
    groups = np.array_split(encoded_words, variant_count) if variant_count else []
    segments = sample.get_segment_names(WORD)
    return [
        group[segments[group] == name]
        for group in groups
        for name in dict.fromkeys(segments[group])
    ]


def _compute_attribution_target(
    sample: Sample, model_outputs: np.ndarray, class_index: int | None
) -> np.ndarray:
    if sample.predictor.run.task.is_regression:
        return model_outputs[:, 0]
    calibration = sample.predictor.calibration
    if class_index is None:
        class_index = calibration.predict_top_class(model_outputs)[0]
    probabilities = calibration.predict_probabilities(model_outputs)[:, class_index]
    # Unlike the probability, the log-odds do not saturate for a confident prediction.
    return logit(probabilities.clip(1e-15, 1 - 1e-15))
