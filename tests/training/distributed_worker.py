"""The program that each rank runs for test_distributed.py. It writes a JSON report."""

import atexit
import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed

import kgmsa
from kgmsa.models.mmkt import MMKT
from kgmsa.registry import MODELS
from kgmsa.settings import merge_settings
from kgmsa.training import trainer
from kgmsa.training.step import TrainingStep
from tests.helpers import CPU_FP32
from tests.small_models import SMALL_MODELS

#: Each leaves some weights without a gradient, in every batch or in some.
ABLATIONS = {
    "gate": ("kd-msa", {"model.weights": "gate", "micro_batch_size": 3}),
    "no-knowledge": ("mmkt", {"model": {"knowledge": "none", "fusion": "concat"}}),
    "frozen": ("mmkt", {"encoder.freeze": True}),
    "checkpointed": ("kd-msa", {"activation_checkpointing": True}),
}
#: The last batch has one sample, so one rank's shard is empty.
SETTINGS = {"epochs": 2, "set": {"batch_size": 8, "model": SMALL_MODELS["mmkt"]}, **CPU_FP32}
CLASS_WEIGHT_SETTINGS = SETTINGS["set"] | {
    "task": "classification",
    "class_weights": "balanced",
    "epochs": 1,
}


class DeterministicMMKT(MMKT):
    """MMKT without dropout, and with an unused parameter."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.unused = type(self.start_state)(self.start_state.detach().clone())

    def train(self, mode=True):
        return super().train(False)


def interrupt_after(step_count):
    original, remaining_steps = TrainingStep.step, iter(range(step_count, -10_000, -1))

    def step(*arguments):
        if not next(remaining_steps):
            os.kill(os.getpid(), signal.SIGINT)
        return original(*arguments)

    TrainingStep.step = step


def write_report(report, rank):
    text = json.dumps(report | {"connected_at_exit": distributed.is_initialized()})
    Path(f"../{rank}.json").write_text(text)


def main(store, rank):
    torch.set_num_threads(1)  # as under torchrun
    report = {"validated": [], "writes": []}
    atexit.register(write_report, report, rank)  # exit handlers run in reverse order
    infer = trainer.infer
    trainer.infer = lambda model, dataset, device_config: (
        report["validated"].append(dataset.ids) or infer(model, dataset, device_config)
    )

    def record_writes(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event in ("os.mkdir", "os.rename", "os.remove"):
            report["writes"].append(str(Path(str(arguments[0])).absolute()))

    sys.addaudithook(record_writes)
    MODELS.register("deterministic", DeterministicMMKT)
    kgmsa.train(store, "deterministic", "deterministic", **SETTINGS)
    weighted_settings = CLASS_WEIGHT_SETTINGS | {"micro_batch_size": 3}
    kgmsa.train(store, "deterministic", "weighted", set=weighted_settings, **CPU_FP32)
    for name, (model, settings) in ABLATIONS.items():
        overrides = merge_settings({"model": SMALL_MODELS[model]}, settings)
        kgmsa.train(store, model, name, epochs=1, set=overrides, device="cpu")
    probe_settings = {"batch_size": 9, "probe_distillation": 0.5}
    kgmsa.train(store, "probe", "probe", epochs=1, set=probe_settings, **CPU_FP32)
    report["uninterrupted"] = str(kgmsa.train(store, **SETTINGS).path)
    if rank == 1:
        interrupt_after(4)
    try:
        kgmsa.train(store, out="resumed", **SETTINGS)
    except KeyboardInterrupt:
        report["stopped"] = True
    kgmsa.train(out="resumed", resume=True, device="cpu")
    try:
        kgmsa.train(store, out="resumed", device="cpu")
    except kgmsa.KgmsaError as error:
        report["error"] = str(error)
