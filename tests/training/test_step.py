import signal
import threading

import numpy as np
import pytest
import torch

from kgmsa.nn import KANLinear
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.inference import infer
from kgmsa.runs.loading import prefetch
from kgmsa.settings import parse_settings
from kgmsa.testing import toy_graphs
from kgmsa.training.distributed import DistributedContext
from kgmsa.training.objective import LabeledSplit
from kgmsa.training.step import TrainingStep
from kgmsa.utils.device import DeviceConfig
from kgmsa.utils.interrupts import defer_interrupts
from tests.small_models import create_small_model


def run_step(model, precision="fp32", **settings):
    """Return a step's loss and gradients, and the bytes saved for its backward pass."""
    dataset, gradients, saved_bytes = toy_graphs(), [], []
    config = parse_settings(TrainConfig, {"model": {}, "encoder": {"name": ""}, **settings})
    data = LabeledSplit(dataset, dataset.labels[:, [0] * 4])
    training_step = TrainingStep(
        model, data, config, DeviceConfig.resolve("cpu", precision), 10, DistributedContext()
    )
    training_step.optimizer.register_step_pre_hook(
        lambda *_: gradients.extend(p.grad.clone() for p in model.parameters())
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved_bytes.append(x.nbytes) or x, lambda x: x
    ):
        (loss,) = training_step.train_on_batches(data, [np.arange(len(dataset))])
    return (loss, gradients), sum(saved_bytes)


@pytest.mark.parametrize("micro_batch_size", [1, 4, 100])
def test_accumulated_gradients_match_full_batch(micro_batch_size):
    def create_model_without_dropout():
        model = create_small_model("mmkt")
        model.train = lambda mode=True: model
        return model

    accumulated, _ = run_step(create_model_without_dropout(), micro_batch_size=micro_batch_size)
    torch.testing.assert_close(
        accumulated, run_step(create_model_without_dropout())[0], atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["mmkt", "kd-msa"])
def test_activation_checkpointing_saves_memory_and_preserves_gradients(name, precision):
    expected, baseline_bytes = run_step(create_small_model(name), precision)
    actual, checkpointed_bytes = run_step(
        create_small_model(name), precision, activation_checkpointing=True
    )
    torch.testing.assert_close(actual, expected)
    assert checkpointed_bytes < baseline_bytes / 2


def test_length_sorted_inference_preserves_sample_order(monkeypatch):
    model, dataset = create_small_model("kd-msa"), toy_graphs()
    expected = model(dataset.batch(np.arange(len(dataset))))
    monkeypatch.setattr("kgmsa.runs.inference._CPU_BATCH_COST", 300)
    output = infer(model, dataset, DeviceConfig.resolve("cpu", "fp32"))
    np.testing.assert_allclose(output.scores, expected.scores.detach(), atol=1e-5)
    np.testing.assert_allclose(output.weights["audio"], expected.weights["audio"], atol=1e-5)


def test_repeated_sigterm_is_deferred():
    stop_flags = []
    with pytest.raises(KeyboardInterrupt), defer_interrupts() as stop:
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            stop_flags.append(stop.is_set())
    assert stop_flags == [True, True]


def test_prefetch_computes_one_result_ahead():
    started = [threading.Event() for _ in range(4)]
    results = prefetch((started[index].set() or 6 // (3 - index) for index in range(4)).__next__)
    assert next(results) == 2
    assert started[1].wait(60) and not started[2].is_set()
    assert [next(results), next(results)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_cuda_graph_on_cpu_falls_back_to_eager_and_logs_reason(capsys):
    actual, expected = (
        run_step(create_small_model("kd-msa"), compile=mode)[0] for mode in ("cuda-graph", "auto")
    )
    torch.testing.assert_close(actual, expected)
    assert capsys.readouterr().err.count("requires a CUDA device, got device='cpu'") == 1


@pytest.mark.parametrize("reaches_min_steps", [False, True])
@pytest.mark.parametrize("compile", ["auto", True, False, "cuda-graph"])
def test_compile_setting_selects_compiled_layers_without_cuda_graph(
    compile, reaches_min_steps, monkeypatch, capsys
):
    model, compiled_layers = create_small_model("kd-msa"), set()
    model.sequences.encoder.fuse = lambda: compiled_layers.add("encoder")
    monkeypatch.setattr(KANLinear, "fuse", lambda _: compiled_layers.add("kan"))
    monkeypatch.setattr(
        "kgmsa.training.step._MIN_STEPS_FOR_COMPILE", 10 if reaches_min_steps else 11
    )
    run_step(model, compile=compile)
    should_compile = {
        "auto": reaches_min_steps,
        True: True,
        False: False,
        "cuda-graph": reaches_min_steps,
    }[compile]
    assert compiled_layers == ({"encoder", "kan"} if should_compile else set())
    assert capsys.readouterr().err.count("without a CUDA graph") == (compile == "cuda-graph")
