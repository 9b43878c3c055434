"""MMKT: knowledge-enhanced, text-guided multimodal sentiment analysis."""

from dataclasses import field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from kgmsa.data import CrossModalEdges
from kgmsa.features.text_encoder import TextEncoder
from kgmsa.losses import LossName, choose_loss
from kgmsa.models.interface import Model, ModelSpec, Output, Targets
from kgmsa.models.knowledge import KnowledgeBranch, count_relations
from kgmsa.models.resolvers import (
    Layer,
    create_fusion_layer,
    create_knowledge_layer,
    create_readout,
)
from kgmsa.models.wiring import Wiring
from kgmsa.nn import (
    FeatureGate,
    Float32Linear,
    TokenEmbedding,
    TransformerLayer,
)
from kgmsa.nn.backends.streams import run_branches
from kgmsa.schema import SEQUENCE_NODES, SUMMARY_TOKENS, TEXT, summary_nodes
from kgmsa.settings import Count, Fraction, NonNegative, settings

_TEXT_SUMMARY = summary_nodes(TEXT)
_KNOWLEDGE = "knowledge"


@settings
class MMKTConfig:
    """The hyperparameters of MMKT.

    Args:
        channels: The feature size of the summary tokens.
        summary_tokens: The number of learned summary tokens for each modality.
        heads: The number of attention heads.
        scales: The number of text scales, and of guidance layers.
        dropout: The dropout probability on each block's output.
        knowledge: The knowledge layer; ``none`` is the MMKT-K ablation.
        knowledge_options: Keyword arguments of the knowledge layer: ``gamma`` and ``as_printed``
            for ``max-ppmi``.
        gamma_learning_rate: The learning rate of the scalar γ.
        train_edge_weights: Whether the PPMI edge weights are trainable.
        readout: The aggregation over the knowledge nodes.
        readout_options: Keyword arguments of the readout.
        fusion: The fusion layer; ``concat`` is the MMKT-T ablation.
        fusion_options: Keyword arguments of the fusion layer.
        loss: The task loss. ``auto`` is L1 for regression, asymmetric for two classes, and
            cross-entropy otherwise.
    """

    channels: Count = 128
    summary_tokens: Count = SUMMARY_TOKENS
    heads: Count = 8
    scales: Count = 3
    dropout: Fraction = 0.1
    knowledge: Layer = "max-ppmi"
    knowledge_options: dict[str, Any] = field(default_factory=dict)
    gamma_learning_rate: NonNegative = 0.01
    train_edge_weights: bool = False
    readout: Layer = "mean"
    readout_options: dict[str, Any] = field(default_factory=dict)
    fusion: Layer = "text-guidance"
    fusion_options: dict[str, Any] = field(default_factory=dict)
    loss: LossName = "auto"


class MMKT(Model):
    """Text guides attention to audio and vision; a SenticNet graph adds word-level sentiment.

    Args:
        config: The hyperparameters.
        spec: The task, modalities and input statistics. Text is required.
        encoder: The text encoder.
    """

    Config = MMKTConfig
    needs_text = True

    def __init__(self, config: MMKTConfig, spec: ModelSpec, encoder: TextEncoder | None) -> None:
        super().__init__(config, spec, encoder)
        channels, token_count = config.channels, config.summary_tokens
        layer_options = {"heads": config.heads, "dropout": config.dropout}
        self.embeddings = nn.ModuleDict(
            {
                modality: TokenEmbedding(width, channels, token_count, config.heads, config.dropout)
                for modality, width in self.sequences.widths.items()
            }
        )
        self.text_scales = nn.ModuleList(
            TransformerLayer(channels, config.heads, config.dropout)
            for _ in range(config.scales - 1)
        )

        self.relations = [(modality, TEXT) for modality in spec.modalities if modality != TEXT]
        if self.relations:
            self.start_state = nn.Parameter(torch.zeros(channels))
            self.guidance = nn.ModuleList(
                create_fusion_layer(
                    config.fusion,
                    config.fusion_options,
                    channels,
                    [TEXT],
                    self.relations,
                    **layer_options,
                )
                for _ in range(config.scales)
            )

        self.knowledge = None if config.knowledge == "none" else self._create_knowledge_branch()
        if self.knowledge:
            self.knowledge_projection = nn.Linear(self.sequences.widths[TEXT], channels)

        joint_channels = channels * (1 + bool(self.relations) + bool(self.knowledge))
        self.gate = FeatureGate(joint_channels, channels)
        self.head = nn.Sequential(
            nn.Dropout(config.dropout), Float32Linear(joint_channels, spec.task.num_outputs)
        )
        use_asymmetric_loss = config.loss == "auto" and spec.task.is_binary
        self.task_loss = choose_loss(
            "asymmetric" if use_asymmetric_loss else config.loss, spec.task
        )

    def _create_knowledge_branch(self) -> KnowledgeBranch:
        config, width = self.config, self.sequences.widths[TEXT]
        layer = create_knowledge_layer(
            config.knowledge, config.knowledge_options, width, partial(count_relations, self.spec)
        )
        readout = create_readout(config.readout, config.readout_options, width)
        return KnowledgeBranch(self.spec, width, layer, readout, config.train_edge_weights)

    def forward(self, batch: HeteroData) -> Output:
        """Summarize each modality, guide them by the text, and predict from the gated branches.

        ``extras`` has each branch's pooled output, ``[batch_size, channels]``.

        :meta private:
        """
        batch_view = Wiring(batch)
        features = self.sequences(batch_view)  # [num_nodes, width] by modality
        # [num_summary_nodes, channels] by modality, and [batch_size, channels]
        summaries, knowledge = self._encode_branches(features, batch_view)
        # Each scale, and `guided` below, is [num_text_summary_nodes, channels].
        scales = self._compute_text_scales(summaries[TEXT], batch_view)

        pool = batch_view.layout(_TEXT_SUMMARY).mean
        branch_outputs = {TEXT: pool(scales[-1])}  # [batch_size, channels] by branch
        if self.relations:
            guided = self._apply_guidance(scales, summaries, batch_view)
            branch_outputs["cross_modal"] = pool(guided)
        if knowledge is not None:
            branch_outputs[_KNOWLEDGE] = knowledge
        joint = torch.cat([x.float() for x in branch_outputs.values()], dim=1)
        embedding = self.gate(joint)  # [batch_size, branches * channels]
        return Output(self.head(embedding), extras=branch_outputs, embedding=embedding)

    def _encode_branches(
        self, features: dict[str, Tensor], batch_view: Wiring
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        def encode_branch(name: str) -> Tensor:
            if self.knowledge and name == _KNOWLEDGE:
                return self.knowledge_projection(self.knowledge(features[TEXT], batch_view))
            return self._summarize_modality(name, features[name], batch_view)

        branch_names = [*features, _KNOWLEDGE] if self.knowledge else list(features)
        summaries = run_branches(encode_branch, branch_names)
        return summaries, summaries.pop(_KNOWLEDGE, None)

    def _compute_text_scales(self, text_summary: Tensor, batch_view: Wiring) -> list[Tensor]:
        scales = [text_summary]
        for layer in self.text_scales:
            scales.append(layer(scales[-1], batch_view.edges(_TEXT_SUMMARY, _TEXT_SUMMARY)))
        return scales

    def _summarize_modality(self, modality: str, x: Tensor, batch_view: Wiring) -> Tensor:
        summary_type, token_count = summary_nodes(modality), self.config.summary_tokens
        return self.embeddings[modality](
            x,
            batch_view.sequence(modality).pos,
            len(batch_view.add_summary(modality, token_count)) // token_count,
            among_tokens=batch_view.edges(summary_type, summary_type),
            from_sequence=batch_view.edges(SEQUENCE_NODES[modality], summary_type),
        )

    def _apply_guidance(
        self, scales: list[Tensor], summaries: dict[str, Tensor], batch_view: Wiring
    ) -> Tensor:
        edges = {pair: batch_view.edges(*map(summary_nodes, pair)) for pair in self.relations}
        state: Tensor = self.start_state
        for layer, text in zip(self.guidance, scales, strict=True):
            state = state + layer(summaries | {TEXT: text}, edges)[TEXT]
        return state

    def loss(self, output: Output, targets: Targets) -> Tensor:
        """Return the mean task loss.

        :meta private:
        """
        return self.task_loss(output.scores, targets.label).mean()

    def learning_rates(self) -> dict[str, float]:
        """Return the learning rate of the knowledge layer's γ.

        :meta private:
        """
        return {"knowledge.layer.gamma": self.config.gamma_learning_rate}

    def edge_transform(self, window: float | None) -> CrossModalEdges:
        """Return the transform for the summary nodes and the attention edges into them.

        :meta private:
        """
        relations = [(summary_nodes(source), _TEXT_SUMMARY) for source, _ in self.relations]
        for modality in self.spec.modalities:
            summary_type = summary_nodes(modality)
            relations += [(SEQUENCE_NODES[modality], summary_type), (summary_type, summary_type)]
        return CrossModalEdges(window, self.config.summary_tokens, relations)
