"""A sample's knowledge edges, and their contributions to the max aggregation."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch_geometric.utils import scatter

from kgmsa.explanations.sample import Sample, record_inputs
from kgmsa.models.knowledge import KnowledgeBranch
from kgmsa.nn import MaxPPMIConv
from kgmsa.schema import WORD, EdgeType


def find_knowledge_branches(model: nn.Module) -> list[KnowledgeBranch]:
    """Return a model's knowledge branches; MMKT has one."""
    return [module for module in model.modules() if isinstance(module, KnowledgeBranch)]


def get_knowledge_edges(sample: Sample) -> pd.DataFrame | None:
    """Return the edges that the knowledge layer receives, or ``None`` if there is no such layer.

    Each endpoint has a node type, an index among that type's nodes and a name. ``weight`` is the
    PPMI, or NaN for an unweighted edge. ``won`` is the fraction of the target's channels in which
    the edge's message is the maximum, or NaN if the layer does not use max aggregation. If the run
    reads a target or context, ``segment`` names the segment of the edge's source node.
    """
    if not (branches := find_knowledge_branches(sample.predictor.model)):
        return None
    branch = branches[0]
    tables = [
        _tabulate_edges(sample, branch, edge_type) for edge_type in branch.edge_types(sample.batch)
    ]
    uses_max_aggregation = isinstance(branch.layer, MaxPPMIConv)
    max_fractions = _compute_max_fractions(sample, branch.layer) if uses_max_aggregation else np.nan
    return pd.concat(tables, ignore_index=True).assign(won=max_fractions)


def _tabulate_edges(sample: Sample, branch: KnowledgeBranch, edge_type: EdgeType) -> pd.DataFrame:
    edges = sample.batch[edge_type]
    columns: dict[str, Any] = {}
    endpoints = zip(
        ("source", "target"), edge_type[::2], edges.edge_index.cpu().numpy(), strict=True
    )
    for endpoint, node_type, nodes in endpoints:
        names = np.array(_get_node_names(sample, branch, node_type), object)
        columns |= {
            f"{endpoint}_type": node_type,
            endpoint: nodes,
            f"{endpoint}_name": names[nodes],
        }
    weight = edges.edge_weight.cpu().numpy() if "edge_weight" in edges else np.nan
    table = pd.DataFrame(columns).assign(weight=weight)
    if "segment" in sample.batch[WORD]:
        table["segment"] = sample.get_segment_names(edge_type[0])[columns["source"]]
    return table


def _get_node_names(sample: Sample, branch: Any, node_type: str) -> list[str]:
    if node_type == WORD:
        return sample.words
    return [branch.attributes[node_type].names[i] for i in sample.batch[node_type].id.tolist()]


def _compute_max_fractions(sample: Sample, layer: Any) -> np.ndarray:
    recorded_messages: list[Tensor] = []
    with (
        record_inputs(layer) as calls,
        layer.register_message_forward_hook(
            lambda _, inputs, messages: recorded_messages.append(messages)
        ),
    ):
        sample.run()
    messages, (_, targets) = recorded_messages[0], calls[0][1]
    is_max = (messages == scatter(messages, targets, reduce="max")[targets]).float()
    tie_counts = scatter(is_max, targets)[targets]
    return (is_max / tie_counts).mean(dim=1).cpu().numpy()
