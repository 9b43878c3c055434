"""Cache the output of a frozen text encoder."""

import math
from pathlib import Path

import numpy as np
import torch

from kgmsa.data import GraphBuilder, GraphDataset, Store
from kgmsa.data.ragged import FrameWriter, Ragged
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models import Wiring
from kgmsa.runs.loading import load_batches
from kgmsa.schema import TOKEN
from kgmsa.utils.device import DeviceConfig
from kgmsa.utils.logging import track_progress

_BATCH_SIZE = 128


def load_or_compute_token_states(
    store: Store, builder: GraphBuilder, encoder: TextEncoder, device_config: DeviceConfig
) -> np.ndarray:
    """Return every token's hidden state, computed once and cached as a view of ``store``."""

    def write_states(directory: Path) -> None:
        dataset = GraphDataset(store.samples, store.tables(builder), inputs={})
        batch_indices = np.array_split(
            np.arange(len(dataset)), math.ceil(len(dataset) / _BATCH_SIZE)
        )
        writer = FrameWriter(directory)
        encoder.to(device_config.device).eval()
        with torch.no_grad(), device_config.autocast():
            for batch in load_batches(
                dataset, track_progress(batch_indices, "encoding texts"), device_config.device
            ):
                sizes = Wiring(batch).layout(TOKEN).sizes
                tokens = batch[TOKEN]
                states = encoder(tokens.id, sizes, type_ids=tokens.get("type_id")).cpu().numpy()
                for sample_states in np.split(states, sizes.cumsum()[:-1]):
                    writer.append(sample_states)
        writer.finish()

    view = store.view_of_states(builder, f"{encoder.weights_hash()} {device_config.precision}")
    return Ragged.load(store.add_view(view, write_states), ["x"]).columns["x"]
