"""The timed implementations. Each runs training rounds, then inference rounds, in a subprocess."""

import resource
from dataclasses import dataclass
from itertools import chain, count, islice, repeat
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed import self_mm
from benchmarks.speed.reference import REFERENCE_MODELS, PaddedBatch
from benchmarks.speed.roofline import count_forward_flops
from benchmarks.speed.timer import RoundTimer
from benchmarks.speed.workloads import BATCH_SIZE, SHAPES, SPLIT_SIZES
from kgmsa import Store
from kgmsa.runs.configuration import resolve_config
from kgmsa.runs.inference import infer
from kgmsa.runs.loading import load_batches
from kgmsa.training.distributed import DistributedContext
from kgmsa.training.setup import TrainingComponents, create_graph_builder
from kgmsa.training.step import TrainingStep
from kgmsa.utils.allocator import retain_freed_memory
from kgmsa.utils.device import DeviceConfig

_STEPS_PER_ROUND, _WARMUP_MULTIPLIER = 8, 2
#: The reference KD-MSA needs over 16 GB at batch size 32.
REFERENCE_BATCH_SIZES = {"mmkt": BATCH_SIZE, "kd-msa": 4}


@dataclass(frozen=True)
class Job:
    """One implementation on one corpus. ``scale`` multiplies the batch count of a round."""

    implementation: str
    corpus: str
    work_directory: Path
    device: str
    scale: int

    @property
    def is_kgmsa(self):
        return not self.implementation.startswith(("self-", "plain-"))


def run_worker(job, connection):
    """Run the rounds that ``connection`` requests, then send peak memory and other statistics."""
    device_config = DeviceConfig.resolve(job.device)
    baselines = {"self": self_mm.measure_self_mm, "plain": _measure_reference}
    measure = baselines.get(job.implementation.partition("-")[0], _measure_kgmsa)
    timer = RoundTimer(connection, device_config.device)
    connection.send(measure(job, device_config, timer) or _get_peak_memory(device_config))


def _get_peak_memory(device_config):
    if device_config.device.type == "cuda":
        # Reserved, since the memory of CUDA graphs does not count as allocated.
        return {"peak_bytes": torch.cuda.max_memory_reserved()}
    return {"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def _prepare_training(job, model, device_config):
    store = Store(job.work_directory / job.corpus)
    config = resolve_config(store, {"model": {"name": model}, "batch_size": BATCH_SIZE})
    builder = create_graph_builder(store, config)
    return store, config, TrainingComponents.prepare(store, config, builder, device_config)


def _sample_batches(sample_count, batch_size):
    for epoch in count():
        order = np.random.default_rng(epoch).permutation(sample_count)
        yield from order[: sample_count - sample_count % batch_size].reshape(-1, batch_size)


@retain_freed_memory()  # as in Trainer.fit
def _measure_kgmsa(job, device_config, timer):
    store, config, components = _prepare_training(job, job.implementation, device_config)
    # Use the full corpus size, since the step count determines whether a run compiles.
    sample_count, *_ = store.manifest.standard_sizes or [len(components.train.dataset)]
    step_count = config.epochs * sample_count // BATCH_SIZE
    training_step = TrainingStep(
        components.model, components.train, config, device_config, step_count, DistributedContext()
    )
    index_batches = _sample_batches(len(components.train.dataset), BATCH_SIZE)
    # The CPU builds a kernel for each new shape, so the warm-up round is longer than the others.
    multipliers = chain([_WARMUP_MULTIPLIER], repeat(1))
    for multiplier, _ in zip(multipliers, timer.iterate_rounds(), strict=False):
        round_batches = list(islice(index_batches, multiplier * _STEPS_PER_ROUND * job.scale))
        timer.sample_count = BATCH_SIZE * len(
            list(training_step.train_on_batches(components.train, round_batches))
        )
    test = store.dataset("test")[: SPLIT_SIZES["test"]]
    for _ in timer.iterate_rounds():
        timer.sample_count = sum(
            len(infer(components.model, test, device_config).scores) for _ in range(job.scale)
        )
    index_batches = np.split(np.arange(len(test)), range(BATCH_SIZE, len(test), BATCH_SIZE))
    with torch.no_grad(), device_config.autocast():
        for _ in timer.iterate_rounds():
            loaded = load_batches(test, index_batches * job.scale, device_config.device)
            timer.sample_count = sum(len(components.model(batch).scores) for batch in loaded)
    statistics = _get_peak_memory(device_config)
    train = components.train.dataset[: SPLIT_SIZES["train"]]
    flops = {"train": 3 * count_forward_flops(components.model, train)}
    statistics["cuda_graph"] = training_step.runner is not None
    return statistics | {"flops": flops | {"predict": count_forward_flops(components.model, test)}}


def _measure_reference(job, device_config, timer):
    name, shape = job.implementation.removeprefix("plain-"), SHAPES[job.corpus]
    _, _, components = _prepare_training(job, name, DeviceConfig.resolve("cpu", "fp32"))
    model, data = (
        REFERENCE_MODELS[name](components.model).to(device_config.device),
        components.train,
    )
    del components
    optimizer = torch.optim.AdamW(model.parameters(), 3e-5)
    lengths = {"text": shape.tokens, "audio": shape.audio[0], "vision": shape.vision[0]}
    index_batches = _sample_batches(len(data.dataset), REFERENCE_BATCH_SIZES[name])

    def compute_losses():
        for indices in islice(index_batches, job.scale):
            batch = PaddedBatch.of(data.dataset.batch(indices).to(device_config.device), lengths)
            yield model(batch, torch.from_numpy(data.labels[indices, 0]).to(batch.ppmi))[1]
            timer.sample_count += len(indices)

    for _ in timer.iterate_rounds():
        for loss in compute_losses():
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        for _ in timer.iterate_rounds():
            list(compute_losses())
