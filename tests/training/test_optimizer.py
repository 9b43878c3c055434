from functools import cache
from itertools import groupby

import pytest
import torch

from kgmsa.features.text_encoder import TextEncoder
from kgmsa.nn.backends import fused_clipping
from kgmsa.nn.backends.bit_dropout import BitDropout
from kgmsa.runs.config import TrainConfig
from kgmsa.settings import parse_settings
from kgmsa.testing import toy_model, write_tiny_encoder
from kgmsa.training.optimizer import (
    ExponentialMovingAverage,
    apply_gradients,
    build_optimizer,
    build_scheduler,
)


def test_model_sets_the_learning_rate_of_a_part_of_the_encoder():
    model = toy_model("text")
    model.learning_rates = lambda: {"sequences.encoder.transformer.embeddings.": 1e-6}
    config = parse_settings(TrainConfig, {"model": {}, "encoder": {"name": ""}})
    groups = build_optimizer(model, config).param_groups
    parameters = {p for group in groups if group["lr"] == 1e-6 for p in group["params"]}
    assert parameters == set(model.sequences.encoder.transformer.embeddings.parameters())


def test_parameter_groups_have_module_specific_learning_rates():
    model = toy_model("mmkt")
    optimizer = build_optimizer(
        model, parse_settings(TrainConfig, {"model": {}, "encoder": {"name": ""}})
    )
    rates = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert len(rates) == len(list(model.parameters()))
    assert rates[next(model.sequences.encoder.parameters())] == (1e-4, 0.01)
    assert rates[model.knowledge.layer.gamma] == (0.01, 0)
    assert rates[model.gate.lin1.weight] == (1e-3, 0.01)


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_layer_decay_reduces_learning_rate_of_lower_layers(model_type, tmp_path):
    model = toy_model("mmkt")
    encoder_directory = write_tiny_encoder(tmp_path, model_type, num_hidden_layers=3)
    encoder = model.sequences.encoder = TextEncoder.pretrained(str(encoder_directory))
    values = {"model": {}, "encoder": {"name": "", "learning_rate": 8, "layer_decay": 0.5}}
    groups = build_optimizer(model, parse_settings(TrainConfig, values)).param_groups
    rates = {p: group["lr"] for group in groups for p in group["params"]}
    assert [rate for rate, _ in groupby(map(rates.get, encoder.parameters()))] == [1, 2, 4, 8]


def test_ema_equals_weighted_mean_and_restores_weights():
    layer, weight_history = torch.nn.Linear(3, 1), []
    ema = ExponentialMovingAverage(layer, time_constant=16)
    for step in range(1, 12):
        torch.nn.init.normal_(layer.weight)
        ema.update(step)
        weight_history.append(layer.weight.detach().clone())
    coefficients = torch.exp(-(10 - torch.arange(2, 11, 2)) / 16)  # updated every second step
    with ema.use_averaged_weights():
        torch.testing.assert_close(
            layer.weight[0], coefficients @ torch.cat(weight_history[1::2]) / coefficients.sum()
        )
    assert layer.weight.equal(weight_history[-1])


def test_learning_rate_warms_up_then_decays():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    (factor,) = build_scheduler(optimizer, total_steps=10, warmup_ratio=0.2).lr_lambdas
    assert [factor(step) for step in (0, 1, 2, 6, 9)] == [0.5, 1, 1, 0.5, 0.125]


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_bit_dropout_drops_fraction_p_and_preserves_mean(p):
    x = torch.ones(999, 401)
    out = BitDropout(p)(x)
    assert (out == 0).float().mean() == pytest.approx(p, abs=0.003)
    assert out.mean() == pytest.approx(1, abs=0.005)
    assert BitDropout(p).eval()(x).equal(x)


@pytest.mark.parametrize("variant", ["fused", "unfused", "grad_scale ignored", "grad_scale raises"])
def test_clipping_matches_clip_grad_norm(variant, monkeypatch):
    original_step, used_scales = torch.optim.AdamW.step, []

    def step(optimizer):
        if hasattr(optimizer, "grad_scale"):
            used_scales.append(optimizer.grad_scale)
            if variant == "grad_scale raises":
                raise TypeError("grad_scale is not supported")
            if variant == "grad_scale ignored":
                optimizer.grad_scale = None
        original_step(optimizer)

    # The last parameter has no gradient.
    actual, expected = (
        [torch.ones(shape, requires_grad=True) for shape in [(3, 4), (), (5,)]] for _ in range(2)
    )
    optimizer = torch.optim.AdamW(actual, 0.1, fused=variant != "unfused")
    reference = torch.optim.AdamW(expected, 0.1)
    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    uncached_probe = fused_clipping._supports_grad_scale.__wrapped__
    monkeypatch.setattr(fused_clipping, "_supports_grad_scale", cache(uncached_probe))
    for scale in 10, 0.01, 3, 0:
        for parameter, reference_parameter in zip(actual[:2], expected[:2], strict=True):
            parameter.grad = scale * torch.randn_like(parameter)
            reference_parameter.grad = parameter.grad.clone()
        apply_gradients(optimizer, 1.0)
        torch.nn.utils.clip_grad_norm_(expected, 1.0)
        reference.step()
    torch.testing.assert_close(actual, expected)
    # One use by the probe, and one for each step if the probe succeeds.
    assert len(used_scales) == {"fused": 5, "unfused": 0}.get(variant, 1)
