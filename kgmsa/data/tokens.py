"""Token nodes, and the edges from each token to the words that it overlaps."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from kgmsa.data.ragged import Ragged
from kgmsa.data.word_linker import CLEAN_TEXT, get_edge_table_name
from kgmsa.errors import DataError
from kgmsa.schema import TOKEN, WORD

TOKEN_ARRAY_COLUMNS = {TOKEN: ["id"], get_edge_table_name(WORD): ["source", "target"]}
_BATCH_SIZE = 4096


def write_tokenizer(directory: Path, tokenizer: Tokenizer) -> None:
    """Write ``tokenizer.json``."""
    (directory / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")


def read_tokenizer(directory: Path) -> Tokenizer:
    """Read ``tokenizer.json`` from ``directory``."""
    path = directory / "tokenizer.json"
    try:
        return Tokenizer.from_buffer(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is missing or corrupt ({error})") from error


def get_max_tokens(tokenizer: Tokenizer) -> int:
    """Return the number of tokens at which ``tokenizer`` truncates a text."""
    assert tokenizer.truncation is not None
    return tokenizer.truncation["max_length"]


def count_unknown_tokens(tokenizer: Tokenizer, tokens: Ragged) -> int:
    """Count the occurrences of the tokenizer's ``unk_token`` in ``tokens``."""
    unknown_token = getattr(tokenizer.model, "unk_token", None)
    return (
        int((tokens.columns["id"] == tokenizer.token_to_id(unknown_token)).sum())
        if unknown_token
        else 0
    )


def tokenize(tokenizer: Tokenizer, words: Mapping[str, Ragged]) -> tuple[dict[str, Ragged], int]:
    """Return the ragged arrays of tokens and token-to-word edges, and the truncated text count."""
    # Encode a literal "[SEP]" as ordinary text. tokenizer.json does not store this flag.
    tokenizer.encode_special_tokens = True
    texts = words[CLEAN_TEXT].to_strings()
    sizes: list[int] = []
    ids, spans, truncated_count = [], [], 0
    for start in range(0, len(texts), _BATCH_SIZE):
        encodings = tokenizer.encode_batch(texts[start : start + _BATCH_SIZE])
        sizes += map(len, encodings)
        ids.append(np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int32))
        spans.append(np.array([span for e in encodings for span in e.offsets], np.int32).ravel())
        truncated_count += sum(bool(encoding.overflowing) for encoding in encodings)
    tokens = Ragged.from_sizes(sizes, id=np.concatenate(ids))
    edges = build_overlap_edges(tokens, np.concatenate(spans).reshape(-1, 2), words[WORD])
    return {TOKEN: tokens, get_edge_table_name(WORD): edges}, truncated_count


def build_overlap_edges(tokens: Ragged, spans: np.ndarray, words: Ragged) -> Ragged:
    """Return the edges from each token to the words that its row of ``spans`` overlaps."""
    # Offsetting the spans by sample_index << 32 allows a single binary search over all samples.
    token_samples = tokens.get_sample_indices()
    token_start, token_end = spans.T + (token_samples << 32)
    word_start, word_end = words.columns["span"].T + (words.get_sample_indices() << 32)
    first_word = np.searchsorted(word_end, token_start, side="right")
    edge_counts = (np.searchsorted(word_start, token_end) - first_word) * (token_end > token_start)

    source = np.repeat(np.arange(len(token_samples)), edge_counts)
    target = (
        first_word[source] + np.arange(len(source)) - (edge_counts.cumsum() - edge_counts)[source]
    )
    edge_samples = token_samples[source]
    return Ragged.from_sizes(
        np.bincount(edge_samples, minlength=len(tokens)),
        source=(source - tokens.offsets[edge_samples]).astype(np.int32),
        target=(target - words.offsets[edge_samples]).astype(np.int32),
    )
