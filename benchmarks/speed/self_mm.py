"""MMSA's Self-MM, run by MMSA's data loader, training loop and test loop."""

import multiprocessing
import subprocess
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain, islice, repeat

import torch

from benchmarks.speed.workloads import BATCH_SIZE, SHAPES

VERSION = "2.2.1"
WORKER_COUNT = 4  # MMSA_run's default


def install_mmsa(directory):
    """Install MMSA into ``directory``, with the two of its dependencies that kgmsa lacks."""
    if not directory.exists():
        options = "--quiet", "--no-deps", "--target", directory
        packages = f"MMSA=={VERSION}", "easydict", "nvidia-ml-py"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)


class _StopLoop(Exception):
    pass


class _TimedLoader:
    """Yields batches for each of ``timer``'s rounds, then raises ``_StopLoop`` to exit MMSA."""

    def __init__(self, loader, timer, steps_per_round, untimed_passes=0):
        self.loader, self.timer, self.steps_per_round = loader, timer, steps_per_round
        self.untimed_passes = untimed_passes

    def __iter__(self):
        if self.untimed_passes:
            self.untimed_passes -= 1
            yield from self.loader
            return
        cycled_batches = chain.from_iterable(repeat(self.loader))
        for _ in self.timer.iterate_rounds():
            for batch in islice(cycled_batches, self.steps_per_round):
                yield batch
                self.timer.sample_count += len(batch["id"])
        raise _StopLoop


def configure_mmsa(corpus, work_directory, device):
    """Return MMSA's ``run`` module, and its arguments for Self-MM on a generated file."""
    sys.path.append(str(work_directory / "mmsa"))
    multiprocessing.set_start_method("fork", force=True)  # for its loader, as in a user's process
    mmsa = import_module("MMSA.run")
    args = mmsa.get_config_regression("self_mm", corpus)
    args.update(dict.fromkeys(["custom_feature", "feature_T", "feature_A", "feature_V"]))
    args.update(featurePath=work_directory / f"{corpus}.pkl", pretrained=SHAPES[corpus].encoder)
    args.update(batch_size=BATCH_SIZE, device=device, train_mode="regression")
    return mmsa, args


def measure_self_mm(job, device_config, timer):
    """Time training and prediction: as shipped, or at kgmsa's precision with its optimiser."""
    mmsa, args = configure_mmsa(job.corpus, job.work_directory, device_config.device)
    torch.manual_seed(0)
    loaders = mmsa.MMDataLoader(args, WORKER_COUNT)
    args.train_samples = len(loaders["train"].dataset)
    model, trainer = mmsa.AMIO(args).to(device_config.device), mmsa.ATIO().getTrain(args)
    if job.implementation == "self-mm-equal":
        model.forward = partial(_forward_with_autocast, model.forward, device_config)
        torch.optim.Adam = partial(torch.optim.AdamW, fused=True)

    # Its optimiser steps after every fourth batch, so a round is a multiple of four batches.
    steps_per_round = args.update_epochs * job.scale
    with suppress(_StopLoop):
        # The first pass only copies the labels.
        trainer.do_train(
            model,
            {"train": _TimedLoader(loaders["train"], timer, steps_per_round, untimed_passes=1)},
        )
    with suppress(_StopLoop):
        trainer.do_test(model, _TimedLoader(loaders["test"], timer, steps_per_round))


def _forward_with_autocast(forward, device_config, *inputs):
    with device_config.autocast():
        return {name: output.float() for name, output in forward(*inputs).items()}
