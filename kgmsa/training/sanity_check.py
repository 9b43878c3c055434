"""Run a model on a few samples, so that an incompatible component fails before training."""

import numpy as np
import torch

from kgmsa.data import GraphDataset
from kgmsa.errors import ConfigError
from kgmsa.models.wiring import to_device
from kgmsa.runs.model_factory import ModelWithTransforms
from kgmsa.schema import EdgeType
from kgmsa.utils.device import DeviceConfig
from kgmsa.utils.logging import logger

_SAMPLE_COUNT = 8


def run_sanity_check(
    model_with_transforms: ModelWithTransforms, dataset: GraphDataset, device_config: DeviceConfig
) -> None:
    """Check that the outputs are finite, and warn if a transform's edges do not affect them."""
    model = model_with_transforms.model.to(device_config.device).eval()
    batch = to_device(
        dataset.batch(np.arange(min(_SAMPLE_COUNT, len(dataset)))), device_config.device
    )

    def compute_outputs(removed_edge_types: set[EdgeType]) -> torch.Tensor:
        subgraph = batch.edge_subgraph(
            {edge_type: batch[edge_type].edge_index[0, :0] for edge_type in removed_edge_types}
        )
        try:
            with torch.no_grad(), device_config.autocast():
                return model(subgraph).scores
        except Exception as error:
            error.add_note(
                f"the model failed on {device_config}, in the sanity check before training"
            )
            raise

    baseline_outputs = compute_outputs(removed_edge_types=set())
    if not baseline_outputs.isfinite().all():
        raise ConfigError(
            f"the scores of the untrained {type(model).__name__} are not finite; "
            "check any custom layers"
        )
    for transform in model_with_transforms.transforms:
        added_edge_types = {
            edge_type for edge_type in transform.added_edge_types if batch[edge_type].num_edges
        }
        if added_edge_types and compute_outputs(removed_edge_types=added_edge_types).equal(
            baseline_outputs
        ):
            logger.warning(f"this model does not seem to use the edges that {transform.name} adds")
