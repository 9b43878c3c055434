"""An adapter from kgmsa's models to PyG's ``Explainer``."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import MessagePassing

from kgmsa.explanations.knowledge import find_knowledge_branches
from kgmsa.models import Model, Wiring
from kgmsa.models.mmkt import MMKT
from kgmsa.schema import SEQUENCE_NODES, EdgeType, attention_edges, summary_nodes


class _MaskHolder(MessagePassing):
    """A placeholder layer on which PyG sets an edge mask.

    It is a subclass because instantiating ``MessagePassing`` itself breaks its later subclasses.
    """


class ExplainerAdapter(nn.Module):
    """Adapts a model and one graph to :class:`torch_geometric.explain.Explainer`.

    PyG sets a heterogeneous mask only on a layer that is registered under its edge type, and it
    fails on an edge type that is empty or has no gradient. The adapter therefore registers a
    placeholder layer for each edge type that the model uses on ``graph``, and forwards its mask
    to the layers that receive those edges. It uses a frozen copy of ``model``, and materializes
    the attention edges.

    Args:
        model: Any kgmsa model.
        graph: One sample's graph.

    Example:
        >>> adapter = ExplainerAdapter(predictor.model, predictor.graphs_of("what a view")[0])
        >>> explainer = Explainer(
        ...     adapter, GNNExplainer(), "model", adapter.model_config, edge_mask_type="object"
        ... )
        >>> explainer(adapter.x_dict, adapter.edge_index_dict).edge_mask_dict
    """

    def __init__(self, model: Model, graph: HeteroData) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False).eval()
        self.graph = _add_attention_edges(model, graph).to(next(model.parameters()).device)
        self._masks: dict[EdgeType, Tensor] = {}
        # Tensors hash by identity, so a layer's edge_index argument is the key of its mask.
        self._masks_by_edge_index: dict[Tensor, Tensor] = {}
        self._register_hooks()

        features = self.model.sequences(Wiring(self.graph))
        #: The token states and the audio and vision features, for each non-empty node type.
        self.x_dict = {SEQUENCE_NODES[modality]: x for modality, x in features.items() if len(x)}
        #: The ``edge_index`` of each edge type that the prediction depends on.
        self.edge_index_dict = {
            edge_type: self.graph[edge_type].edge_index
            for edge_type in self._find_used_edge_types()
        }
        #: Node counts. Pass them to the explainer as a keyword argument to extract subgraphs.
        self.num_nodes_dict = {
            node_type: self.graph[node_type].num_nodes for node_type in self.graph.node_types
        }
        self.mask_holders = nn.ModuleDict(
            {"__".join(edge_type): _MaskHolder() for edge_type in self.edge_index_dict}
        )
        self.eval()

    @property
    def model_config(self) -> dict[str, str]:
        """The ``model_config`` argument of PyG's ``Explainer``."""
        task = self.model.spec.task
        class_mode = "binary_classification" if task.multilabel else "multiclass_classification"
        mode = "regression" if task.is_regression else class_mode
        return {"mode": mode, "task_level": "graph", "return_type": "raw"}

    def forward(
        self, x_dict: Mapping[str, Tensor], edge_index_dict: Mapping[EdgeType, Tensor], **_: Any
    ) -> Tensor:
        """Run the model with the edge masks that the explainer has set.

        Args:
            x_dict: Node features, with the keys and shapes of :attr:`x_dict`.
            edge_index_dict: Must be :attr:`edge_index_dict`.
            **_: Ignored; PyG forwards the explainer's keyword arguments.

        Returns:
            The regression prediction or the logits, ``[1, num_outputs]``.
        """
        masks = {}
        for edge_type in edge_index_dict:
            holder: Any = self.mask_holders["__".join(edge_type)]
            if (mask := holder._edge_mask) is not None:
                masks[edge_type] = mask.sigmoid() if holder._apply_sigmoid else mask.clone()
        return self._compute_scores(x_dict, self._create_unit_masks() | masks)

    def _compute_scores(
        self, x_dict: Mapping[str, Tensor], masks: dict[EdgeType, Tensor]
    ) -> Tensor:
        self._masks = masks
        self._masks_by_edge_index = {
            self.graph[edge_type].edge_index: masks[edge_type] for edge_type in masks
        }
        return self.model(copy.copy(self.graph).set_value_dict("x", x_dict)).scores

    def _create_unit_masks(self) -> dict[EdgeType, Tensor]:
        edge_index_dict = self.graph.edge_index_dict
        return {
            edge_type: torch.ones_like(edge_index[0], dtype=torch.float32)
            for edge_type, edge_index in edge_index_dict.items()
        }

    @torch.enable_grad()
    def _find_used_edge_types(self) -> list[EdgeType]:
        masks = {
            edge_type: mask.requires_grad_()
            for edge_type, mask in self._create_unit_masks().items()
        }
        if (scores := self._compute_scores(self.x_dict, masks)).requires_grad:
            scores.sum().backward()
        return [
            edge_type for edge_type, mask in masks.items() if len(mask) and mask.grad is not None
        ]

    def _register_hooks(self) -> None:
        for layer, edge_types in _get_concatenated_edge_types(self.model, self.graph).items():
            layer.register_forward_pre_hook(partial(self._concatenate_masks, edge_types))
        for layer in self.model.modules():
            if isinstance(layer, MessagePassing):
                layer.register_forward_pre_hook(self._set_mask, with_kwargs=True)

    def _concatenate_masks(self, edge_types: Sequence[EdgeType], _: nn.Module, args: tuple) -> None:
        self._masks_by_edge_index[args[1]] = torch.cat(
            [self._masks[edge_type] for edge_type in edge_types]
        )

    def _set_mask(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Tensor) and argument in self._masks_by_edge_index:
                set_masks(layer, self._masks_by_edge_index[argument], argument, apply_sigmoid=False)
                return
        clear_masks(layer)


def _add_attention_edges(model: Model, graph: HeteroData) -> HeteroData:
    """Materialize the implicit attention edges, preserving the edges that ``graph`` has."""
    explicit_graph = model.edge_transform(None)(copy.copy(graph).cpu())
    return explicit_graph.set_value_dict("edge_index", graph.edge_index_dict)


def _get_concatenated_edge_types(model: Any, graph: HeteroData) -> dict[nn.Module, list[EdgeType]]:
    """Map each layer whose ``edge_index`` concatenates edge types to those types, in order."""
    edge_types_by_layer = {
        branch.layer: branch.edge_types(graph) for branch in find_knowledge_branches(model)
    }
    embeddings: Any = model.embeddings if isinstance(model, MMKT) else {}
    for modality, embedding in embeddings.items():
        sources = summary_nodes(modality), SEQUENCE_NODES[modality]
        edge_types_by_layer[embedding.layer] = [
            attention_edges(source, sources[0]) for source in sources
        ]
    return edge_types_by_layer
