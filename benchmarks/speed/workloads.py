"""Real transcripts with generated frames, as one MMSA file that every implementation reads."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
from transformers import AutoTokenizer

import kgmsa

BATCH_SIZE = 32
#: MOSI's split sizes. The larger corpora are sampled down to them.
SPLIT_SIZES = {"train": 1284, "valid": 229, "test": 686}
MOSEI_SECONDS_PER_WORD, SIMS_SECONDS_PER_CHARACTER = 0.35, 0.23
ENGLISH_ENCODER, CHINESE_ENCODER = "google-bert/bert-base-uncased", "google-bert/bert-base-chinese"


@dataclass(frozen=True)
class CorpusShape:
    """A corpus's MMSA file. Each stream is its padded length, width and frame rate."""

    title: str
    encoder: str
    tokens: int
    audio: tuple[int, int, float]
    vision: tuple[int, int, float]


SHAPES = {
    "mosi": CorpusShape("MOSI", ENGLISH_ENCODER, 50, (375, 5, 12.5), (500, 20, 15)),
    "mosei": CorpusShape("MOSEI", ENGLISH_ENCODER, 50, (500, 74, 20), (500, 35, 15)),
    "sims": CorpusShape("CH-SIMS", CHINESE_ENCODER, 39, (400, 33, 43), (55, 709, 10)),
}


def prepare_workload(corpus, corpora, work_directory):
    """Write ``<corpus>.pkl`` and the store ``<corpus>`` in ``work_directory``, if missing."""
    store = work_directory / corpus
    if store.exists():
        return
    if corpus == "twitter2019":
        kgmsa.preprocess(corpus, corpora / corpus, store, encoder=ENGLISH_ENCODER)
        return
    shape, rng = SHAPES[corpus], np.random.default_rng(0)
    clips = _load_clips(corpus, corpora).sample(sum(SPLIT_SIZES.values()), random_state=0)
    splits = np.repeat(list(SPLIT_SIZES), list(SPLIT_SIZES.values()))
    content = {name: _build_split(clips[splits == name], shape, rng) for name in SPLIT_SIZES}
    (file := work_directory / f"{corpus}.pkl").write_bytes(pickle.dumps(content, protocol=4))
    kgmsa.preprocess(corpus, file, store, encoder=shape.encoder)


def _load_clips(corpus, corpora):
    ids = {"video_id": str, "clip_id": str}
    clips = pd.read_csv(corpora / corpus / "label.csv", dtype=ids, keep_default_na=False)
    if corpus == "mosei":
        return clips.assign(seconds=MOSEI_SECONDS_PER_WORD * clips["text"].str.split().str.len())
    if corpus == "sims":
        return clips.assign(seconds=SIMS_SECONDS_PER_CHARACTER * clips["text"].str.len())
    columns = "start", "end", *ids, "score"
    times = pd.read_csv(corpora / "samples" / "mosi_segment_times.csv", names=columns, dtype=ids)
    return clips.merge(times.assign(seconds=times["end"] - times["start"]), on=list(ids))


def _build_split(clips, shape, rng):
    tokens = AutoTokenizer.from_pretrained(shape.encoder)(
        clips["text"].tolist(), padding="max_length", truncation=True, max_length=shape.tokens
    )
    token_fields = "input_ids", "attention_mask", "token_type_ids"
    split_data = {
        "id": (clips["video_id"] + "$_$" + clips["clip_id"]).tolist(),
        "raw_text": clips["text"].tolist(),
        "text_bert": np.stack([tokens[field] for field in token_fields], axis=1),
        "regression_labels": clips["label"].to_numpy(),
    }
    if shape.encoder == CHINESE_ENCODER:
        split_data |= {f"regression_labels_{m}": clips[f"label_{m}"].to_numpy() for m in "TAV"}
    streams = {"audio": shape.audio, "vision": shape.vision}
    for modality, (padded_length, width, rate) in streams.items():
        lengths = np.ceil(clips["seconds"].to_numpy() * rate).clip(1, padded_length).astype(int)
        frames = rng.standard_normal((len(clips), padded_length, width), np.float32)
        frames[np.arange(padded_length) >= lengths[:, None]] = 0
        split_data |= {modality: frames, f"{modality}_lengths": lengths.tolist()}
    return split_data
