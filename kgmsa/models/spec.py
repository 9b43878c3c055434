"""The properties of a model that its training data determines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import Compose

from kgmsa.data import GraphBuilder
from kgmsa.data.checked_transform import CheckedTransform
from kgmsa.data.dataset import Transform
from kgmsa.data.inputs import ModalityStatistics
from kgmsa.schema import EVOKED_BY, EVOKES, TOKEN, TOKEN_TO_WORD, WORD, Language, Task
from kgmsa.utils.device import preserve_random_state

_EXAMPLE_TEXT, _EXAMPLE_SPANS = "an example", [[0, 2], [3, 10]]


@dataclass(frozen=True)
class ModelSpec:
    """The properties of a model that the training data determines.

    Args:
        task: The prediction task: regression, or classification with its class names.
        modalities: The enabled modalities, in the order text, audio, vision.
        inputs: The fitted statistics of each enabled modality other than text.
        num_words: The word vocabulary size, including the id for unknown words.
        language: The language of the texts.
        added_nodes: For each node type that a transform adds, the node names, indexed by ``id``.
        transforms: The transforms that are applied to each input graph, in order.
        segments: Which of ``target`` and ``context`` the graphs include.
    """

    task: Task
    modalities: tuple[str, ...]
    inputs: Mapping[str, ModalityStatistics]
    num_words: int
    language: Language = "en"
    added_nodes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    transforms: Sequence[Transform] = field(default=(), compare=False)
    segments: tuple[str, ...] = ()

    @classmethod
    def from_builder(
        cls,
        builder: GraphBuilder,
        task: Task,
        modalities: Sequence[str],
        transforms: Sequence[Transform] = (),
    ) -> Self:
        """Describe the graphs of a builder.

        :meta private:
        """
        added_nodes = {
            node_type: names
            for transform in transforms
            for node_type, names in get_node_names(transform).items()
        }
        linker = builder.linker
        return cls(
            task,
            tuple(modalities),
            builder.inputs,
            len(linker.ppmi),
            linker.language,
            added_nodes,
            tuple(transforms),
            builder.segments,
        )

    def create_example_graph(self) -> HeteroData:
        """Create a small graph with the node and edge types of the model's input graphs.

        Returns:
            A generated graph with two nodes of each stored type, after :attr:`transforms`.
        """
        graph = _create_untransformed_graph(self.inputs)
        if self.segments:
            graph[TOKEN].type_id = torch.zeros_like(graph[TOKEN].id)
            for node_type in TOKEN, WORD, *EVOKES:
                graph[node_type].segment = torch.zeros_like(graph[node_type].id)
        with preserve_random_state(torch.device("cpu")):
            for transform in self.transforms:
                try:
                    graph = CheckedTransform(type(transform).__name__, transform)(graph)
                except Exception as error:
                    error.add_note("the input was a generated graph, used to list the added types")
                    raise
        return graph


def get_node_names(transform: Transform) -> dict[str, Sequence[str]]:
    """Return the ``node_names`` of a transform, or of all components of a ``Compose``."""
    node_names = dict(getattr(transform, "node_names", {}))
    for component in transform.transforms if isinstance(transform, Compose) else ():
        node_names |= get_node_names(component)
    return node_names


def _create_untransformed_graph(inputs: Mapping[str, ModalityStatistics]) -> HeteroData:
    graph, count = HeteroData(sample_id="example", text=_EXAMPLE_TEXT), len(_EXAMPLE_SPANS)
    for node_type in TOKEN, WORD, *EVOKES, *inputs:
        nodes = graph[node_type]
        nodes.num_nodes = count
        if node_type in inputs and inputs[node_type].width:
            nodes.x = torch.zeros(count, inputs[node_type].width)
        else:
            nodes.id = torch.zeros(count, dtype=torch.long)
        if node_type in (TOKEN, *inputs):
            nodes.pos = torch.arange(count)
    graph[WORD].span = torch.tensor(_EXAMPLE_SPANS)
    graph[WORD].in_lexicon = torch.zeros(count, dtype=torch.bool)

    graph[TOKEN_TO_WORD].edge_index = torch.arange(count).repeat(2, 1)
    for attribute_type in EVOKES:
        for edge_type in EVOKES[attribute_type], EVOKED_BY[attribute_type]:
            graph[edge_type].edge_index = torch.arange(count).repeat(2, 1)
            graph[edge_type].edge_weight = torch.ones(count)
    return graph
