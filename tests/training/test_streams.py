"""Run the multi-stream code on a CPU, with mock streams that detect data races."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kgmsa.nn.backends import attention, streams, varlen_attention
from kgmsa.testing import toy_graphs, toy_model
from kgmsa.training.objective import Objective

CUDA = torch.device("cuda")


class MockStream:
    """A stream with a vector clock, which counts each stream's operators that it has waited for."""

    device = CUDA

    def __init__(self):
        self.clock = {self: 0}

    def wait_stream(self, other):
        for stream, time in other.clock.items():
            self.clock[stream] = max(time, self.clock.get(stream, 0))


class RaceDetector(TorchDispatchMode):
    """Lists the operators that read a tensor without having waited for its producer."""

    def __init__(self):
        super().__init__()
        self.current, self.producers, self.races = MockStream(), {}, []

    @contextmanager
    def use_stream(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, stream = operator(*args, **kwargs or {}), self.current
        for storage in get_storages((args, kwargs)):
            producer, time, _ = self.producers.get(storage.data_ptr(), (stream, 0, None))
            if stream.clock.get(producer, 0) < time:
                self.races.append(operator)
        stream.clock[stream] += 1
        for storage in () if operator.is_view else get_storages(result):
            # The reference to the storage keeps its address from being reused.
            self.producers[storage.data_ptr()] = stream, stream.clock[stream], storage
        return result


def get_storages(values):
    return [x.untyped_storage() for x in tree_leaves(values) if torch.is_tensor(x) and x.numel()]


@pytest.fixture
def detector(monkeypatch):
    detector = RaceDetector()
    monkeypatch.setattr(streams, "get_stream", cache(lambda *_: MockStream()))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: detector.current)
    monkeypatch.setattr(torch.cuda, "stream", detector.use_stream)
    return detector


def test_detector_reports_cross_branch_read(detector):
    shared = {}
    with detector, streams.enable_streams(CUDA):
        streams.run_branches(lambda _: shared.setdefault("x", torch.ones(2)) * 2, "ab")
    assert detector.races == [torch.ops.aten.mul.Tensor]


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", ["mmkt", "kd-msa"])
def test_model_branches_have_no_data_race(name, is_frozen, detector, monkeypatch):
    def read_inputs(*inputs, **_):
        return inputs[0] + sum(x.sum() for x in inputs[1:5])

    monkeypatch.setattr(varlen_attention, "varlen_attn", read_inputs)
    monkeypatch.setattr(attention, "supports_varlen_attention", lambda *_: True)
    model, dataset = toy_model(name), toy_graphs()
    batch = dataset.with_padding(dataset.padding(6)).batch(range(6))
    if is_frozen:
        batch["token"].x = torch.randn(batch["token"].num_nodes, model.sequences.encoder.width)
    with detector, streams.enable_streams(CUDA):
        Objective(model)(batch, torch.zeros(4, 6))
    assert not detector.races and len(detector.current.clock) >= 3
