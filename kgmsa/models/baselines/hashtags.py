"""Find the tokens of a batch's hashtags."""

import re

import numpy as np
from torch import Tensor
from torch_geometric.utils import scatter

from kgmsa.models.wiring import Wiring
from kgmsa.schema import TOKEN, TOKEN_TO_WORD, WORD

# Twitter2019's texts have a space after the "#".
_HASHTAG = re.compile(r"#\w+|(?<!\S)# \w+")


def get_hashtag_mask(batch_view: Wiring) -> Tensor:
    """Return a mask ``[num_tokens]`` of the tokens whose word starts inside a hashtag."""
    batch, word_layout = batch_view.batch, batch_view.layout(WORD)
    texts = [batch.text] if isinstance(batch.text, str) else batch.text
    text_offsets = np.cumsum([0, *map(len, texts)])
    character_mask = np.zeros(text_offsets[-1], np.float32)
    for offset, text in zip(text_offsets, texts, strict=False):
        for match in _HASHTAG.finditer(text):
            character_mask[offset + match.start() : offset + match.end()] = 1

    word_starts = word_layout.upload(text_offsets[word_layout.samples]) + batch[WORD].span[:, 0]
    word_mask = word_layout.upload(character_mask)[word_starts]
    token_indices, word_indices = batch[TOKEN_TO_WORD].edge_index
    token_count = len(batch_view.layout(TOKEN))
    return scatter(word_mask[word_indices], token_indices, dim_size=token_count) > 0
