"""Restrict attention over a batch's tokens to those of the utterances."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad
from torch_geometric.data.storage import NodeStorage
from torch_geometric.utils import scatter

from kgmsa.errors import ConfigError
from kgmsa.features.encoder_check import SAME_SHAPE_TOLERANCE, is_close
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.nn import Layout
from kgmsa.nn.padded_layout import PaddedLayout


@torch.no_grad()
def check_encoder_is_bidirectional(encoder: TextEncoder | None, segments: Sequence[str]) -> None:
    """Raise ``ConfigError`` if ``segments`` cannot affect the utterance's token states."""
    if encoder is None or not segments:
        return
    was_training, sizes = encoder.training, np.array([2])
    first, second = (encoder.eval()(torch.tensor([3, last_id]), sizes)[0] for last_id in (4, 5))
    encoder.train(was_training)
    if is_close(first, second, SAME_SHAPE_TOLERANCE):
        raise ConfigError(
            f"the text encoder is causal, so the utterance cannot attend to the "
            f"{' or '.join(segments)}; use an encoder like BERT, or set "
            + " and ".join(f"use_{name}=false" for name in segments)
        )


def copy_segments_to_host(tokens: NodeStorage) -> None:
    """Copy ``tokens.segment``, if present, to the NumPy array ``tokens.host_segment``."""
    if "segment" in tokens and "host_segment" not in tokens:
        tokens.host_segment = tokens.segment.cpu().numpy()


def exclude_context_sources(
    layouts: Sequence[Layout], tokens: NodeStorage, has_token_sources: bool
) -> tuple[Layout, Layout]:
    """Return the source and target layouts of edges from utterance tokens only.

    The sample count is doubled, and target and context tokens move to the added samples, which
    have no queries. No shape depends on the segments, as a CUDA graph requires. Edges from other
    node types get the same sample count, so that they can be concatenated with these.
    """
    source, target = layouts
    return _double_samples(source, tokens if has_token_sources else None), _double_samples(target)


def _double_samples(layout: Layout, tokens: NodeStorage | None = None) -> Layout:
    sample_count = layout.num_samples
    if isinstance(layout, PaddedLayout):
        if tokens is None:
            return PaddedLayout(pad(layout.counts, (0, sample_count)), layout.index, layout.longest)
        index = layout.index + sample_count * (tokens.segment > 0)
        counts = scatter(torch.ones_like(index), index, dim_size=2 * sample_count)
        return PaddedLayout(counts, index, layout.longest, is_sorted=False)
    samples = layout.samples
    if tokens is not None:
        segment = tokens.host_segment if "host_segment" in tokens else tokens.segment.cpu().numpy()
        samples = samples + sample_count * (segment > 0)
    return Layout(samples, 2 * sample_count, layout.device)
