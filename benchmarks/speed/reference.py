"""Unoptimized reference implementations of MMKT and KD-MSA: padded tensors and pykan's layer.

They copy a kgmsa model's weights, at its default settings, and use none of its layers. So they
are both a speed baseline and the tests' oracle.
"""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.utils import to_dense_batch
from transformers import AutoModel

from kgmsa.nn import KANLinear

MASK_VALUE = -1e9


@dataclass
class PaddedBatch:
    """A batch: ``[B, L, ...]`` values and ``[B, L]`` masks by modality, and the knowledge graph."""

    values: dict
    masks: dict
    word_tokens: torch.Tensor  # [B, words, L], 1 where a token is part of a word
    has_word: torch.Tensor  # [B, words]
    ppmi: torch.Tensor  # [B, words, 7], 0 where there is no edge

    @classmethod
    def of(cls, batch, lengths=None):
        """Pad each modality to its length in ``lengths``, or to the batch's maximum if greater."""
        size, values, masks = len(batch.sample_id), {}, {}
        for modality, node_type in {"text": "token", "audio": "audio", "vision": "vision"}.items():
            nodes = batch[node_type]
            length = max(int(nodes.ptr.diff().max()), (lengths or {}).get(modality, 1))
            values[modality], masks[modality] = to_dense_batch(
                nodes.id if node_type == "token" else nodes.x, nodes.batch, 0, length, size
            )
        words = batch["word"]
        index = torch.arange(words.num_nodes).to(words.ptr) - words.ptr[words.batch]
        _, has_word = to_dense_batch(index, words.batch, batch_size=size)
        word_tokens = has_word.new_zeros(*has_word.shape, masks["text"].size(1)).float()
        token, word = batch["token", "word"].edge_index
        word_tokens[words.batch[word], index[word], batch["token"].pos[token]] = 1
        ppmi = word_tokens.new_zeros(*has_word.shape, 7)
        for node_type, offset in ("polarity", 0), ("intensity", 2):
            edges = batch["word", node_type]
            (word, node), weights = edges.edge_index, edges.edge_weight
            ppmi[words.batch[word], index[word], batch[node_type].id[node] + offset] = weights
        return cls(values, masks, word_tokens, has_word, ppmi)


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


class ReferenceModel(nn.Module):
    """Holds the copied weights under their names, and the operations common to both models."""

    def __init__(self, model):
        super().__init__()
        self.config, self.spec = model.config, model.spec
        transformer = model.sequences.encoder.transformer
        self.encoder = AutoModel.from_config(
            copy.deepcopy(transformer.config), attn_implementation="sdpa", add_pooling_layer=False
        )
        self.encoder.load_state_dict(transformer.state_dict())
        self.kans = {
            name: layer.to_pykan()
            for name, layer in model.named_modules()
            if isinstance(layer, KANLinear)
        }
        self.weights = {
            name: nn.Parameter(weight.detach().clone())
            for name, weight in model.named_parameters()
            if not name.startswith(("sequences.", *self.kans))
        }
        self.registered_modules = nn.ModuleList(
            [*self.kans.values(), nn.ParameterList(self.weights.values())]
        )

    def encode_sequences(self, batch):
        states = self.encoder(batch.values["text"], batch.masks["text"].long()).last_hidden_state
        return {m: states if m == "text" else batch.values[m] for m in self.spec.modalities}

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, weight.shape, weight, bias)

    def apply_dropout(self, x):
        return F.dropout(x, self.config.dropout, self.training)

    def mlp(self, name, x):
        return self.linear(f"{name}.2", F.gelu(self.linear(f"{name}.0", x)))

    def kan(self, name, x):
        hidden = self.norm(f"{name}.1", self.kans[f"{name}.0"](x.flatten(0, -2))[0])
        return self.kans[f"{name}.2"](hidden)[0].unflatten(0, x.shape[:-1])

    def project(self, name, x):
        x = self.linear(f"{name}.lin", x)
        length, width = x.shape[1:]
        angles = torch.arange(length)[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
        return x + torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1).to(x)

    def attend(self, name, query, source, mask):
        key, value = (
            self.linear(f"{name}.lin_key", source),
            self.linear(f"{name}.lin_value", source),
        )
        query, key, value = (
            x.unflatten(2, (self.config.heads, -1)).transpose(1, 2) for x in (query, key, value)
        )
        logits = query @ key.mT / query.size(3) ** 0.5
        out = logits.masked_fill(~mask[:, None, None], MASK_VALUE).softmax(3) @ value
        return out.transpose(1, 2).flatten(2) * mask.any(1)[:, None, None]

    def attention(self, name, x, source, mask):
        query = self.linear(f"{name}.lin_query", x)
        return self.linear(f"{name}.lin_out", self.attend(name, query, source, mask))

    def transformer(self, name, x, mask=None, feed_forward=None):
        mask = torch.ones_like(x[..., 0], dtype=torch.bool) if mask is None else mask
        normed = self.norm(f"{name}.attention_norm", x)
        x = x + self.apply_dropout(self.attention(f"{name}.attention", normed, normed, mask))
        normed = self.norm(f"{name}.feed_forward_norm", x)
        return x + self.apply_dropout((feed_forward or self.mlp)(f"{name}.feed_forward", normed))


class ReferenceMMKT(ReferenceModel):
    def forward(self, batch, labels):
        """Return the scores and the L1 loss."""
        features = self.encode_sequences(batch)
        summaries = {m: self.summarize(m, x, batch.masks[m]) for m, x in features.items()}
        text, guided = summaries.pop("text"), self.weights["start_state"]
        for scale in range(self.config.scales):
            text = self.transformer(f"text_scales.{scale - 1}", text) if scale else text
            guided = guided + self.apply_text_guidance(
                f"guidance.{scale}", text, summaries, batch.masks
            )
        knowledge = self.linear(
            "knowledge_projection", self.encode_knowledge(features["text"], batch)
        )
        joint = torch.cat([text.mean(1), guided.mean(1), knowledge], dim=1)
        gate = self.linear("gate.lin2", self.linear("gate.lin1", joint).relu()).sigmoid()
        scores = self.linear("head.1", self.apply_dropout(gate * joint))
        return scores, F.l1_loss(scores[:, 0], labels)

    def summarize(self, modality, x, mask):
        name, count = f"embeddings.{modality}", self.config.summary_tokens
        tokens = self.weights[f"{name}.tokens"].expand(len(x), -1, -1)
        x = torch.cat([tokens, self.project(f"{name}.projection", x)], dim=1)
        return self.transformer(f"{name}.layer", x, F.pad(mask, (count, 0), value=True))[:, :count]

    def apply_text_guidance(self, name, text, summaries, masks):
        query, attended = self.linear(f"{name}.query.1", self.norm(f"{name}.query.0", text)), 0
        for index, (modality, source) in enumerate(summaries.items()):
            source = self.norm(f"{name}.source_norms.{index}", source)
            present = masks[modality].any(1, keepdim=True).expand(source.shape[:2])
            attended = attended + self.attend(f"{name}.attentions.{index}", query, source, present)
        return self.apply_dropout(self.linear(f"{name}.out.0", attended))

    def encode_knowledge(self, states, batch):
        words = batch.word_tokens @ states / batch.word_tokens.sum(2, keepdim=True).clamp(min=1)
        node_types = "polarity", "intensity"
        attributes = torch.cat(
            [self.weights[f"knowledge.attributes.{k}.weight"] for k in node_types]
        )
        attributes = attributes.expand(len(words), -1, -1)
        updated = (
            self.aggregate_max_ppmi(words, attributes, batch.ppmi),
            self.aggregate_max_ppmi(attributes, words, batch.ppmi.mT),
        )
        present = batch.has_word, batch.ppmi.any(1)
        return masked_mean(torch.cat(updated, dim=1), torch.cat(present, dim=1))

    def aggregate_max_ppmi(self, x, neighbours, weights):
        messages = weights[..., None] * neighbours[:, None]
        max_messages = messages.masked_fill(weights[..., None] == 0, MASK_VALUE).amax(2)
        gamma = self.weights["knowledge.layer.gamma"]
        return torch.where(weights.any(2, keepdim=True), gamma * x + (1 - gamma) * max_messages, x)


class ReferenceKDMSA(ReferenceModel):
    def forward(self, batch, labels):
        """Return the scores and the total loss."""
        states, masks = self.encode_sequences(batch), batch.masks
        states = {m: x if m == "text" else self.encode(m, x, masks[m]) for m, x in states.items()}
        pooled = {m: masked_mean(x, masks[m]) for m, x in states.items()}
        unimodal_scores = [
            self.kan(f"decoders.{m}.1", self.norm(f"decoders.{m}.0", pooled[m])) for m in states
        ]
        unimodal_scores = torch.cat(unimodal_scores, dim=1)
        present = torch.stack([masks[m].any(1) for m in states], dim=1)

        projected = {m: self.linear(f"projections.{m}", x) for m, x in states.items()}
        branches = {m: self.encode_guided_branch(m, projected, masks) for m in states}
        slots = torch.stack([self.pool_time_slots(branches[m], masks[m]) for m in states], 1)
        consensus = self.mlp("head", self.fuse(slots, present / present.sum(1, keepdim=True)))
        logits = -self.config.k * (unimodal_scores - consensus).detach() ** 2
        fused = self.fuse(slots, logits.masked_fill(~present, MASK_VALUE).softmax(1))
        scores = self.mlp("head", fused)

        loss = F.l1_loss(scores[:, 0], labels)
        for modality, score, mask in zip(states, unimodal_scores.T, present.T, strict=True):
            features = self.linear(f"projections.{modality}", pooled[modality])
            similarity = F.normalize(fused[mask]) @ F.normalize(features[mask]).T
            contrast = -(similarity / self.config.nce_temperature).log_softmax(1).diag().mean()
            loss = loss + self.config.unimodal_weight * F.l1_loss(score[mask], labels[mask])
            loss = loss + self.config.nce_weight * contrast
        return scores, loss

    def encode(self, modality, x, mask):
        x = self.project(f"encoders.{modality}.projection", x)
        for layer in range(self.config.layers):
            x = self.transformer(f"encoders.{modality}.layers.{layer}", x, mask, self.kan)
        return self.norm(f"encoders.{modality}.norm", x)

    def encode_guided_branch(self, modality, projected, masks):
        name, x = f"fusion.branches.{modality}", projected[modality]
        other_modalities = [other for other in projected if other != modality]
        attended = sum(
            self.attention(f"{name}.attentions.{m}", x, projected[m], masks[m])
            for m in other_modalities
        )
        source_count = sum(masks[m].any(1) for m in other_modalities).clamp(min=1)[:, None, None]
        x = self.norm(f"{name}.attention_norm", x + self.apply_dropout(attended) / source_count)
        x = x + self.apply_dropout(self.mlp(f"{name}.feed_forward", x))
        return self.norm(f"{name}.feed_forward_norm", x)

    def pool_time_slots(self, x, mask):
        """Weight each node in each slot by their overlap, on a time axis from 0 to ``slots``."""
        slots = torch.arange(self.config.slots).to(x)[:, None]
        node_length = len(slots) / mask.sum(1).clamp(min=1)[:, None, None]
        starts = torch.arange(x.size(1)).to(x) * node_length
        overlap = torch.minimum(starts + node_length, slots + 1) - torch.maximum(starts, slots)
        return (overlap.clamp(min=0) * mask[:, None]) @ x

    def fuse(self, slots, weights):
        x = self.norm("fused_norm", (slots * weights[:, :, None, None]).sum(1))
        return self.transformer("fused_layer", x).mean(1)


REFERENCE_MODELS = {"mmkt": ReferenceMMKT, "kd-msa": ReferenceKDMSA}
