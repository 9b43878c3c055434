"""The self-check and its outcomes, with a capture whose replay calls the function again."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from kgmsa.models.mmkt import MMKT
from kgmsa.nn.backends.static_backward import StaticBackward
from kgmsa.testing import toy_model
from kgmsa.training.cuda_graph import runner
from kgmsa.training.cuda_graph.self_check import SelfCheckError, check_results
from kgmsa.utils.device import DeviceConfig
from tests.helpers import zero_dropout_rates
from tests.small_models import create_small_model
from tests.training.helpers import BATCHES, create_training_step

FP32, BF16 = (DeviceConfig.resolve("cpu", precision) for precision in ("fp32", "bf16"))
SMALL_MMKT_SETTINGS = {"channels": 16, "heads": 2, "scales": 1, "loss": "mse"}


class CountingCapture:
    def __init__(self):
        self.replay_count = 0

    def __call__(self, function):
        function()

        def replay():
            self.replay_count += 1
            function()

        return replay


def train_model(model, capture, batches=BATCHES[:5], **settings):
    """Return the ``TrainingStep``, its losses and its final weights."""
    training_step, data = create_training_step(copy.deepcopy(model), FP32, capture, **settings)
    losses = torch.stack(list(training_step.train_on_batches(data, batches)))
    return training_step, losses, parameters_to_vector(training_step.model.parameters())


def get_rng_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def create_model(layer=None):
    """Return a small MMKT, with ``layer`` applied to each sample's joint vector."""
    model = toy_model("mmkt", SMALL_MMKT_SETTINGS)
    model.gate = nn.Sequential(model.gate, layer or nn.Identity())
    return model


@pytest.mark.parametrize("name", ["mmkt", "kd-msa"])
def test_replayed_steps_equal_eager_ones_and_include_the_last_batch(name, capsys):
    model, capture = (
        zero_dropout_rates(create_small_model(name, {"loss": "mse"})),
        CountingCapture(),
    )
    training_step, losses, _ = train_model(model, capture, weight_averaging=0.2)
    assert set(training_step.runner.backward_graphs) == {6, 1}
    assert "replaying CUDA graphs for batch size 6 and 1" in capsys.readouterr().err
    # The self-check replays both backward graphs, and the update twice. One batch is too large.
    assert capture.replay_count == 4 + 2 * 4
    torch.testing.assert_close(losses, train_model(model, None)[1], atol=1e-3, rtol=1e-3)


def test_a_passed_self_check_leaves_the_model_and_rngs_unchanged():
    model = create_model()
    expected, states = copy.deepcopy(model.state_dict()), get_rng_states()
    training_step, _ = create_training_step(model, FP32, CountingCapture())
    assert training_step.runner and get_rng_states() == states
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
    assert not any(
        x.any() for state in training_step.optimizer.state.values() for x in state.values()
    )


def corrupt_replay(graph_index, corrupt):
    """Return a capture that passes its ``graph_index``-th function to ``corrupt`` on replay."""
    functions = []

    def capture(function):
        functions.append(function)
        return (lambda: corrupt(function)) if len(functions) == graph_index + 1 else function

    return capture


def scale_one_gradient(function, factor=1.05):
    function()
    list(function.func.gradients.values())[-2].mul_(factor)


def use_other_dropout_masks(function):
    torch.rand(1)
    function()


def use_stale_labels(function):
    function.args[1].zero_()
    function()


def use_stale_learning_rate(function):
    function.args[2][-1] = 0
    function()


def fail_capture(function):
    function()
    raise RuntimeError("operation not permitted when stream is capturing")


def exhaust_memory(function):
    function()
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    "capture, message",
    [
        (corrupt_replay(0, scale_one_gradient), "size 6: the gradient of head.1.weight has rel"),
        (corrupt_replay(1, scale_one_gradient), "size 1: the gradient of head.1.weight has rel"),
        (corrupt_replay(0, lambda f: scale_one_gradient(f, torch.nan)), "weight is not finite"),
        (corrupt_replay(0, lambda _: None), "is not finite"),
        (corrupt_replay(0, use_other_dropout_masks), "the replay differs from the eager step"),
        (corrupt_replay(0, use_stale_labels), "the replay differs from the eager step"),
        (corrupt_replay(2, use_stale_learning_rate), "the replayed update differs"),
        (fail_capture, "RuntimeError: operation not permitted when stream is capturing"),
        (exhaust_memory, "out of memory: Tried to allocate 2.00 GiB"),
    ],
)
def test_a_failed_self_check_trains_exactly_like_compile_false(capture, message, capsys):
    model = create_model()
    states = get_rng_states()
    training_step, data = create_training_step(copy.deepcopy(model), FP32, capture)
    assert (
        not training_step.runner
        and not training_step.optimizer.state
        and get_rng_states() == states
    )
    assert message in capsys.readouterr().err
    losses = torch.stack(list(training_step.train_on_batches(data, BATCHES[:2])))
    _, expected_losses, expected_weights = train_model(model, capture, BATCHES[:2], compile=False)
    assert losses.equal(expected_losses)
    assert parameters_to_vector(training_step.model.parameters()).equal(expected_weights)


class Warmup(nn.Module):
    step = 0

    def forward(self, x):
        self.step += 1
        return x * (1 if self.step < 100 else 2)


class RarelySkipped(nn.Module):
    def forward(self, x):
        return x * (random.random() > 1e-6)


class PrivateGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return x * (self.rng.random() > 1e-6)


class ReassignedWeight(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.01, 0.01)
        return super().forward(x)


class BatchCentering(nn.Module):
    def forward(self, x):
        return x - 0.1 * x.mean(dim=0)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(48))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(dim=0), 0.1)
        return x


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training)


@pytest.mark.parametrize(
    "layer, message",
    [
        (FunctionalDropout(), "replaying CUDA graphs"),
        (BatchCentering(), "padding samples change the result"),
        (RunningMean(), "padding samples change the result: the buffer gate.1.mean"),
        (PrivateGenerator(), "each step changes model.gate.1.rng"),
        (ReassignedWeight(48, 48), "each step changes the storage of model.gate.1.weight"),
        (Warmup(), "each step changes model.gate.1.step"),
        (RarelySkipped(), "each step changes Python's random state"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_self_check_accepts_or_rejects_custom_layer(layer, message, capsys):
    model = create_model(layer)
    model.__class__ = type("Subclass", (MMKT,), {})
    expected_state = copy.deepcopy(model.state_dict())
    training_step, _ = create_training_step(model, FP32, CountingCapture())
    assert message in capsys.readouterr().err
    assert bool(training_step.runner) == message.startswith("replaying")
    assert getattr(layer, "step", 0) == 0
    torch.testing.assert_close(model.state_dict(), expected_state, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name, model_settings, settings, message",
    [
        ("misa", {}, {}, "replaying CUDA graphs"),
        ("att-bert", {}, {}, "has no attribute 'text'"),
        ("kd-msa", {"weights": "gate"}, {}, "has no attribute 'sample_id'"),
        ("text", {}, {"micro_batch_size": 2}, "micro_batch_size=2 is below batch_size=6"),
        ("text", {}, {"activation_checkpointing": True}, "activation_checkpointing=false"),
        ("text", {}, {"batch_size": 100}, "replaying CUDA graphs for batch size 19;"),
    ],
    ids=str,
)
def test_log_reports_whether_cuda_graph_is_used(name, model_settings, settings, message, capsys):
    create_training_step(
        create_small_model(name, model_settings), FP32, CountingCapture(), **settings
    )
    assert message in capsys.readouterr().err


def test_batches_above_the_token_limit_run_eagerly(monkeypatch, capsys):
    monkeypatch.setattr(runner, "_MAX_TOKENS", 10)
    assert not create_training_step(toy_model("text"), FP32, CountingCapture())[0].runner
    assert "tokens, and above 10 eager steps" in capsys.readouterr().err


def test_loading_optimizer_state_preserves_captured_addresses():
    saved = train_model(create_model(), None, BATCHES[:1])[0].optimizer.state_dict()
    optimizer = create_training_step(create_model(), FP32, CountingCapture())[0].optimizer

    def get_addresses():
        return {(id(p), k): x.data_ptr() for p, s in optimizer.state.items() for k, x in s.items()}

    addresses = get_addresses()
    optimizer.load_state_dict(saved)
    assert get_addresses() == addresses
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"])


class SharedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.constrained = nn.Linear(8, 8)

    def forward(self, x, labels):
        x = x.clone()
        self.constrained.weight.data.clamp_(-0.1, 0.1)
        labels = labels + self.constrained(x.detach().clone())
        before = self.first(x).relu_()
        after = self.first(x.mul_(2))
        return (self.second(before + after) @ self.second.weight - labels).square().mean()


@pytest.mark.parametrize("seed", range(3))
def test_static_backward_equals_autograd_for_reused_and_modified_tensors(seed):
    torch.manual_seed(seed)
    module = SharedWeights()
    gradients = {parameter: torch.empty_like(parameter) for parameter in module.parameters()}
    backward = StaticBackward(module, gradients, BF16)
    for _ in range(2):  # the second pass must use the updated weights
        inputs = torch.randn(2, 3, 5, 8)
        backward(*inputs)
        with BF16.autocast():
            loss = module(*inputs)
        torch.testing.assert_close(backward.loss, loss)
        expected = torch.autograd.grad(loss, list(gradients))
        torch.testing.assert_close(tuple(gradients.values()), expected, atol=0.01, rtol=0.02)
        for parameter in gradients:
            nn.init.normal_(parameter, std=0.3)


def test_relative_error_is_checked_per_gradient():
    expected = {"gradient": {"large": torch.ones(100), "small": torch.full((4,), 0.1)}}
    actual = {"gradient": {"large": torch.ones(100), "zero": torch.tensor(1e-6)}}
    with pytest.raises(SelfCheckError, match=r"the gradient of small has relative error 1 > 0\.05"):
        check_results(actual, expected, 0.05, "")
    actual["gradient"]["small"] = torch.full((4,), 0.101)
    assert check_results(actual, expected, 0.05, "") == pytest.approx(0.01, rel=1e-3)
