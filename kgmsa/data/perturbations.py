"""PyG transforms that perturb a sample's inputs. Apply them before any that add nodes or edges.

Random draws depend only on the seed and the sample id, not on batching or order.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import BaseTransform

from kgmsa.data.dataset import GraphDataset
from kgmsa.schema import ATTRIBUTE_NAMES, TEXT, TOKEN, WORD


def _get_node_types(modality: str) -> tuple[str, ...]:
    """Return the node types of ``modality``. Word and attribute nodes derive from the text."""
    return (TOKEN, WORD, *ATTRIBUTE_NAMES) if modality == TEXT else (modality,)


class RemoveModality(BaseTransform):
    """Removes a modality, which gives the graph of a sample in which it is missing.

    Args:
        modality: ``text``, ``audio`` or ``vision``.
        empty_text: The token ids of an empty text, ``tokenizer.encode("").ids``.
    """

    def __init__(self, modality: str, empty_text: Sequence[int] = ()) -> None:
        self.modality = modality
        self.empty_text = empty_text

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` without the modality's nodes and edges.

        :meta private:
        """
        data = data.subgraph(dict.fromkeys(_get_node_types(self.modality), torch.arange(0)))
        if self.modality == TEXT:
            ids = torch.tensor(self.empty_text, dtype=torch.long)
            data[TOKEN].update({"id": ids, "pos": torch.arange(len(ids)), "num_nodes": len(ids)})
            for key in {"segment", "type_id"} & set(data[TOKEN]):
                data[TOKEN][key] = torch.zeros_like(ids)
            data.text = ""
        return data


class ShuffleModality(BaseTransform):
    """Permutes one modality across the samples, so that no sample keeps its own.

    Args:
        modality: ``text``, ``audio`` or ``vision``.
        graphs: The dataset that the transform will be applied to.
        seed: The seed of the permutation.
    """

    def __init__(self, modality: str, graphs: GraphDataset, seed: int = 0) -> None:
        self.modality = modality
        self._dataset = graphs.with_transform(None)
        # A cyclic permutation has no fixed point, so no sample is its own source.
        cycle, ids = np.random.default_rng(seed).permutation(len(graphs)), graphs.ids
        self._source_indices = {
            ids[index]: int(cycle[position - 1]) for position, index in enumerate(cycle)
        }

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` with the modality's nodes and edges taken from another sample.

        :meta private:
        """
        source_graph, node_types = (
            self._dataset.get(self._source_indices[data.sample_id]),
            _get_node_types(self.modality),
        )
        edge_types = [
            edge_type for edge_type in source_graph.edge_types if edge_type[0] in node_types
        ]
        for key in *node_types, *edge_types:
            data[key].update(source_graph[key])
        if self.modality == TEXT:
            data.text = source_graph.text
        return data


class _FramePerturbation(BaseTransform):
    def __init__(self, modality: str, rate: float, seed: int = 0) -> None:
        if not 0 <= rate <= 1:
            raise ValueError(f"rate must be from 0 to 1, got {rate}")
        self.modality, self.rate, self.seed = modality, rate, seed

    def _draw_node_mask(self, data: HeteroData) -> tuple[torch.Tensor, np.random.Generator]:
        """Return the node mask and its generator. Masks are nested as ``rate`` increases."""
        sample_hash = zlib.crc32(f"{self.modality} {data.sample_id}".encode())
        rng = np.random.default_rng([self.seed, sample_hash])
        return torch.from_numpy(rng.random(data[self.modality].num_nodes) < self.rate), rng


class DropFrames(_FramePerturbation):
    """Drops frames, image regions or attribute words. The remaining nodes keep their ``pos``.

    Args:
        modality: ``audio`` or ``vision``.
        rate: The probability of dropping each node.
        seed: The seed of the node mask.
    """

    def forward(self, data: HeteroData) -> HeteroData:
        """Return the subgraph of ``data`` without the masked nodes.

        :meta private:
        """
        return data.subgraph({self.modality: ~self._draw_node_mask(data)[0]})


class NoiseFrames(_FramePerturbation):
    """Replaces frames or image regions by Gaussian noise with the training mean and variance.

    Args:
        modality: ``audio`` or ``vision``.
        rate: The probability of replacing each node.
        seed: The seed of the node mask and the noise.
    """

    def forward(self, data: HeteroData) -> HeteroData:
        """Return ``data`` with noise as the features of the masked nodes.

        :meta private:
        """
        (mask, rng), x = self._draw_node_mask(data), data[self.modality].x
        noise = torch.from_numpy(rng.standard_normal(tuple(x.shape), np.float32))
        data[self.modality].x = torch.where(mask[:, None], noise, x)
        return data
