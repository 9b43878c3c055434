"""Input features for every node type of a sample graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from kgmsa.data import ConnectNodeTypes
from kgmsa.data.dataset import Transform
from kgmsa.errors import DataError
from kgmsa.models.initialization import create_module_from_store, list_modalities, open_store
from kgmsa.models.interface import Model
from kgmsa.models.knowledge import WordPooling, get_attribute_names
from kgmsa.models.sequences import NamedEmbedding, Sequences
from kgmsa.models.spec import ModelSpec
from kgmsa.models.wiring import Wiring
from kgmsa.nn import NodeLinear
from kgmsa.nn.module_utils import format_repr
from kgmsa.schema import EVOKES, SEGMENTS, SEQUENCE_NODES, TEXT, TOKEN, WORD, EdgeType
from kgmsa.utils.paths import AnyPath


class NodeEncoder(nn.Module):
    """Computes the ``x_dict`` that PyG's heterogeneous layers take.

    Tokens get the text encoder's states, and words the mean of their tokens. Attribute nodes and
    other nodes with ``node_names`` get embeddings, and frames and other nodes with ``x`` keep it.
    Each type is then projected to ``channels``. A type without any features, such as ``sample``,
    gets one learned vector. The nodes of a target or context also get an embedding of their
    ``segment``. Create the module with :meth:`from_store` or :meth:`from_model`.

    Args:
        spec: The modalities, input statistics and transforms.
        sequences: Computes the features of the token, audio and vision nodes.
        channels: The size of each output.

    Shapes:
        - **input:** a batch of sample graphs, or a single graph
        - **output:** ``[num_nodes, channels]`` for each node type

    Example:
        >>> dataset = store.dataset("train", transform=ConnectNodeTypes())
        >>> encoder = NodeEncoder.from_store(store, 64)
        >>> conv = HGTConv(64, 64, encoder.metadata())
        >>> batch = next(iter(DataLoader(dataset, batch_size=32)))
        >>> conv(encoder(batch), batch.edge_index_dict)["sample"]  # [32, 64]
    """

    def __init__(self, spec: ModelSpec, sequences: Sequences, channels: int) -> None:
        super().__init__()
        self.sequences, self.channels = sequences, channels
        graph = ConnectNodeTypes()(spec.create_example_graph())
        widths = {SEQUENCE_NODES[name]: width for name, width in sequences.widths.items()}
        if TOKEN in widths:
            widths[WORD] = widths[TOKEN]
        self._excluded_types = {*SEQUENCE_NODES.values(), WORD} - set(widths)
        if TEXT not in sequences.widths:
            self._excluded_types |= set(EVOKES)
        self._node_types = [
            node_type for node_type in graph.node_types if node_type not in self._excluded_types
        ]
        self._edge_types = [
            edge_type
            for edge_type in graph.edge_types
            if self._excluded_types.isdisjoint(edge_type[::2])
        ]

        self.word_pooling = WordPooling()
        self.embeddings, self.constants = nn.ModuleDict(), nn.ParameterDict()
        node_names = get_attribute_names(spec)
        for node_type in (name for name in self._node_types if name not in widths):
            if node_type in node_names:
                widths[node_type] = widths.get(TOKEN, channels)
                self.embeddings[node_type] = NamedEmbedding(
                    node_names[node_type], widths[node_type]
                )
            elif "x" in graph[node_type]:
                widths[node_type] = graph[node_type].num_features
            else:
                self.constants[node_type] = nn.Parameter(torch.randn(channels))
        self.projections = nn.ModuleDict(
            {node_type: NodeLinear(width, channels) for node_type, width in widths.items()}
        )
        self.segment_embedding = (
            nn.Embedding(len(SEGMENTS), channels, padding_idx=0) if spec.segments else None
        )

    @classmethod
    def from_store(
        cls,
        store: AnyPath,
        channels: int,
        *,
        modalities: str | Sequence[str] | None = None,
        encoder: str | Path | None = None,
        transform: Transform | None = None,
        allow_informative_absence: bool = False,
    ) -> Self:
        """Create a node encoder with a pretrained text encoder, for a store's graphs.

        Args:
            store: The store, or its path.
            channels: The size of each output.
            modalities: The modalities to encode; by default all that the store has.
            encoder: A text encoder with the store's vocabulary; by default the store's.
            transform: The dataset's transform, if it adds node or edge types other than those of
                :class:`~kgmsa.data.ConnectNodeTypes`.
            allow_informative_absence: Accept a modality whose presence predicts the label.

        Returns:
            The module, in training mode.
        """
        store = open_store(store)
        return create_module_from_store(
            lambda spec, text_encoder: cls(spec, Sequences(text_encoder, spec.inputs), channels),
            store,
            list_modalities(store, modalities),
            encoder,
            transform,
            allow_informative_absence,
        )

    @classmethod
    def from_model(cls, model: Model, channels: int) -> Self:
        """Create a node encoder in the constructor of a :class:`Model`.

        A model receives batches without the ``sample`` node and its edges, so its ``forward`` must
        start with ``batch = ConnectNodeTypes()(batch)``.

        Args:
            model: The model, which remains the only owner of the text encoder's parameters.
            channels: The size of each output.

        Returns:
            The module, to be assigned to an attribute of ``model``.

        Example:
            >>> self.node_encoder = NodeEncoder.from_model(self, 64)  # in __init__
            >>> batch = ConnectNodeTypes()(batch)  # in forward
            >>> x_dict = self.node_encoder(batch)
            >>> x_dict = self.conv(x_dict, self.node_encoder.get_edge_index_dict(batch))
        """
        node_encoder = cls(model.spec, model.sequences, channels)
        # As a submodule of both, the text encoder would be in the state dict twice.
        del node_encoder.sequences
        vars(node_encoder)["sequences"] = model.sequences
        return node_encoder

    def metadata(self) -> tuple[list[str], list[EdgeType]]:
        """List the types of the graph after :class:`~kgmsa.data.ConnectNodeTypes`.

        Returns:
            The node types and the edge types, without those of disabled modalities.
        """
        return list(self._node_types), list(self._edge_types)

    def get_edge_index_dict(self, batch: HeteroData) -> dict[EdgeType, Tensor]:
        """Select the edges between the encoded node types.

        Args:
            batch: A batch after :class:`~kgmsa.data.ConnectNodeTypes`.

        Returns:
            ``batch.edge_index_dict`` without the disabled modalities, in the order of
            :meth:`metadata`, on which ``HGTConv`` relies.

        Raises:
            DataError: If ``batch`` lacks an edge type of :meth:`metadata`.
        """
        edge_index_dict = batch.edge_index_dict
        for edge_type in self._edge_types:
            if edge_type not in edge_index_dict:
                raise DataError(
                    f"the batch has no edge type {edge_type}; start the model's forward with "
                    "`batch = ConnectNodeTypes()(batch)` (from kgmsa.data), and pass the model's "
                    "transform, if any, as the dataset's transform argument"
                )
        return {edge_type: edge_index_dict[edge_type] for edge_type in self._edge_types}

    def forward(self, batch: HeteroData) -> dict[str, Tensor]:
        """Compute the features of every node type.

        Args:
            batch: A batch of sample graphs, or a single graph.

        Returns:
            Float32 features ``[num_nodes, channels]`` for each node type of :meth:`metadata` that
            ``batch`` has.
        """
        features = {SEQUENCE_NODES[name]: x for name, x in self.sequences(Wiring(batch)).items()}
        if TOKEN in features:
            features[WORD] = self.word_pooling(features[TOKEN], batch)
        return {
            node_type: self._encode_nodes(node_type, batch, features.get(node_type))
            for node_type in self._node_types
            if node_type in batch.node_types
        }

    def _encode_nodes(self, node_type: str, batch: HeteroData, x: Tensor | None) -> Tensor:
        nodes = batch[node_type]
        if node_type in self.constants:
            return self.constants[node_type].repeat(nodes.num_nodes, 1)
        if node_type in self.embeddings:
            x = self.embeddings[node_type](nodes.id)
        out = self.projections[node_type](nodes.x.float() if x is None else x).float()
        if self.segment_embedding is None or "segment" not in nodes:
            return out
        return out + self.segment_embedding(nodes.segment)

    def __repr__(self) -> str:
        return format_repr(self, self.channels, node_types=self._node_types)
