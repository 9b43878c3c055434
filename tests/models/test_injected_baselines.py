"""MAG-BERT, CENet and TCMCL against per-sample references, and training with injected layers."""

import copy
import math
from itertools import permutations

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, gelu, pad

import kgmsa
from kgmsa.errors import ConfigError
from kgmsa.explanations import ExplainerAdapter
from kgmsa.models import Wiring
from kgmsa.nn.fusion.adaptation_gate import AdaptationGate
from kgmsa.schema import Record, Task
from kgmsa.testing import toy_graphs, toy_model, toy_targets
from kgmsa.training import Trainer
from kgmsa.utils.device import DeviceConfig
from tests.helpers import CPU_FP32, zero_dropout_rates
from tests.training.helpers import create_training_step
from tests.training.test_cuda_graph import CountingCapture
from tests.training.test_step import run_step

INJECTING_MODELS = "mag-bert", "cenet"


def create_randomized_model(name, settings=None, **options):
    """Return a model whose new weights are large enough for each term to matter."""
    model = toy_model(name, settings, **options)
    for parameter_name, parameter in model.named_parameters():
        if not parameter_name.startswith("sequences."):
            nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize("beta", [0.1, 100.0])
def test_adaptation_gate_matches_its_equation(beta):
    gate = AdaptationGate(6, [2, 3], beta)
    x, *features = (torch.randn(5, size) for size in (6, 2, 3))
    for index, actual in enumerate(gate(x, features)):
        shift = sum(
            gate.gates[m](torch.cat([f[index], x[index]])).relu() * gate.shifts[m](f[index])
            for m, f in enumerate(features)
        )
        alpha = min(beta * x[index].norm() / shift.norm(), 1)
        torch.testing.assert_close(actual, gate.norm(x[index] + alpha * shift))


@torch.no_grad()
def test_cenet_matches_per_sample_reference():
    model, dataset = create_randomized_model("cenet", {"depth": 0}), toy_graphs()
    scores, bert = model(dataset.batch(np.arange(19))).scores, model.sequences.encoder.transformer
    for graph, actual in zip(dataset, scores, strict=True):
        x, attended = bert.embeddings(graph["token"].id[None])[0], []
        for name, branch in model.branches.items():
            frames = branch.embedding(graph[name].x)
            weights = (8 * branch.query(x) @ branch.attention.lin_key(frames).T).softmax(dim=1)
            attended.append(weights @ branch.attention.lin_value(frames))
        state = bert.encoder.layer[0]((x + model.shift(torch.cat(attended, dim=1)))[None])[0, 0]
        expected = model.head.output(model.head.pooler(state).tanh())
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def enhance_text(layer, text, frames, channel_embeddings):
    """Apply TCMCL's layer to one sample, head by head."""
    x, source = (pad(z[:50].T, (0, 50 - len(z[:50]))) for z in (text, frames))
    source = source if channel_embeddings is None else source + channel_embeddings.T
    query = layer.lin_query(layer.attention_norm(x))
    key, value = (lin(layer.attention_norm(source)) for lin in (layer.lin_key, layer.lin_value))
    heads = [
        (query[:, h] @ key[:, h].T / math.sqrt(10)).softmax(dim=1) @ value[:, h]
        for h in torch.arange(50).split(10)
    ]
    x = x + layer.lin_out(torch.cat(heads, dim=1))
    norm, hidden, *_, output = layer.feed_forward
    return (x + output(gelu(hidden(norm(x))))).T


@torch.no_grad()
def test_tcmcl_reads_the_magnitude_of_a_constant_feature():
    vector = np.random.default_rng(0).normal(size=(1, 16)).astype(np.float32)
    batch = toy_graphs([Record("0", "good", label=0, vision=vector)]).batch(np.arange(1))
    model = create_randomized_model("tcmcl")
    initial_scores = model(batch).scores
    batch["vision"].x = 2 * batch["vision"].x
    assert (model(batch).scores - initial_scores).abs() > 1e-3


@pytest.mark.parametrize("task, channels", [(Task(), None), (Task(("a", "b", "c")), 8)], ids=str)
@torch.no_grad()
def test_tcmcl_matches_per_sample_reference(task, channels):
    model = create_randomized_model("tcmcl", {"frame_channels": channels}, task=task)
    dataset, views, scores = toy_graphs(), {}, []
    output, targets = model(dataset.batch(np.arange(19))), toy_targets(model, dataset)
    for index, graph in enumerate(dataset):
        text, first_state = model.sequences.features("text", Wiring(graph)), 0
        for name, project in model.frame_projections.items():
            frames = project(model.alignment(graph[name].x, name, Wiring(graph)))
            enhanced = enhance_text(model.enhancement, text, frames, model.channel_embeddings)
            first_state = first_state + enhanced[0]
            if len(graph[name].x):
                views[index, name] = model.projection(enhanced).mean(1), enhanced.mean(1)
        scores.append(model.head.output(model.head.pooler(first_state).tanh()))
    torch.testing.assert_close(output.scores, torch.stack(scores), atol=1e-4, rtol=1e-4)

    def compute_logit(first, second):
        return cosine_similarity(first, second, dim=0).item() / 0.7

    complete = [i for i in range(19) if (i, "audio") in views and (i, "vision") in views]
    instance_loss = sum(
        cross_entropy(
            torch.tensor(
                [
                    [compute_logit(views[i, a][0], views[j, b][1]) for j in complete]
                    for i in complete
                ]
            ),
            torch.arange(len(complete)),
        )
        for a, b in permutations(["audio", "vision"])
    )
    classes, losses = targets.label.sign() if task.is_regression else targets.label, []
    for anchor, (vector, _) in views.items():
        logits = {key: compute_logit(vector, x) for key, (x, _) in views.items() if key != anchor}
        if positives := [x for key, x in logits.items() if classes[key[0]] == classes[anchor[0]]]:
            losses.append(math.log(sum(map(math.exp, logits.values()))) - np.mean(positives))
    errors = output.scores[:, 0] - targets.label
    task_loss = (
        errors.square().mean()
        if task.is_regression
        else cross_entropy(output.scores, classes.long())
    )
    expected = task_loss + 0.05 * instance_loss + 0.1 * 0.7 * np.mean(losses)
    assert model.loss(output, targets).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("name", [*INJECTING_MODELS, "tcmcl"])
def test_model_passes_the_cuda_graph_self_check(name):
    device_config = DeviceConfig.resolve("cpu", "fp32")
    assert create_training_step(toy_model(name), device_config, CountingCapture())[0].runner


@pytest.mark.parametrize("name", INJECTING_MODELS)
def test_activation_checkpointing_preserves_gradients(name):
    expected, actual = (
        run_step(toy_model(name, {"depth": 0}), activation_checkpointing=is_enabled)[0]
        for is_enabled in (False, True)
    )
    torch.testing.assert_close(actual, expected)


def test_lora_trains_the_adapters_and_the_injected_layer():
    pytest.importorskip("peft")
    model, dataset = zero_dropout_rates(toy_model("mag-bert")), toy_graphs()
    initial_state = copy.deepcopy(model.state_dict())
    Trainer(model, dataset, dataset, epochs=1, encoder={"lora_rank": 2}, **CPU_FP32).fit()
    changed = " ".join(k for k, x in model.state_dict().items() if not x.equal(initial_state[k]))
    assert "gate.shifts.0.weight" in changed and "query.weight" in changed
    assert "word_embeddings" not in changed


def test_frozen_encoder_is_not_cached_and_the_gate_trains(demo_store, tmp_path, monkeypatch):
    monkeypatch.delattr("kgmsa.training.setup.load_or_compute_token_states")
    settings = {"encoder.freeze": True}
    run = kgmsa.train(demo_store, "mag-bert", tmp_path, epochs=1, set=settings, **CPU_FP32)
    assert kgmsa.evaluate(run.path, split="valid", **CPU_FP32).metrics == run.validation
    model = kgmsa.Predictor(run.path, **CPU_FP32).model
    assert model.gate.norm.bias.any()
    torch.testing.assert_close(
        model.sequences.encoder.state_dict(), toy_model("text").sequences.encoder.state_dict()
    )


@pytest.mark.parametrize("name", INJECTING_MODELS)
def test_explainer_gets_gradients_for_tokens_and_frames(name):
    adapter = ExplainerAdapter(toy_model(name), toy_graphs()[0])
    x_dict = {key: x.detach().requires_grad_() for key, x in adapter.x_dict.items()}
    adapter(x_dict, adapter.edge_index_dict).sum().backward()
    assert len(x_dict) > 1 and all(x.grad.any() for x in x_dict.values())


def test_invalid_use_of_injection_raises_config_error():
    with pytest.raises(ConfigError, match="between 0 and 1"):
        toy_model("cenet", {"depth": 2})
    with pytest.raises(ConfigError, match=r"requires sequences\.enable_injection"):
        toy_model("text").sequences.encode_text(Wiring(toy_graphs()[0]), torch.neg)
