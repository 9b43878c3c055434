"""Measure the latency of commands and API calls, on a small and on a large job.

    python -m benchmarks.waits CORPORA

CORPORA contains twitter2019/. Small is the generated demo corpus with MiniLM; large is Twitter2019
with BERT-base. Commands are timed from process start to exit, with the encoders already downloaded.
"""

import argparse
import multiprocessing
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.reporting import describe_machine, format_table, time_command, write_results

TEXT = "so glad it rains again on my day off"


def train_until_first_step(store, run):
    """Run `kgmsa train` and raise SIGINT at its first step. Call this in a new process."""
    import kgmsa.cli
    from kgmsa.training.checkpoints import CheckpointCallback
    from kgmsa.training.step import TrainingStep

    step, save = TrainingStep.step, CheckpointCallback.save

    def interrupt_at_first_step(*arguments):
        print(time.time())
        signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    def time_save(*arguments):
        start = time.perf_counter()
        save(*arguments)
        print(time.perf_counter() - start)

    TrainingStep.step, CheckpointCallback.save = interrupt_at_first_step, time_save
    kgmsa.cli.main(["train", "--data", store, "--out", run])


def time_startup_and_checkpoint(store, run):
    program = f"import sys, {__spec__.name} as m; m.train_until_first_step(*sys.argv[1:])"
    start = time.time()
    process = subprocess.run([sys.executable, "-c", program, store, run], stdout=subprocess.PIPE)
    first_step_time, checkpoint = map(float, process.stdout.split())
    return {"`train`, until its first step": first_step_time - start, "A checkpoint": checkpoint}


def time_python_api(run):
    import pandas as pd

    import kgmsa

    predictor, seconds = kgmsa.Predictor(run), []
    for index in range(40):
        start = time.perf_counter()
        predictor(TEXT + " again" * (index % 10))
        seconds.append(time.perf_counter() - start)
    rate = pd.read_csv(run / "history.csv")["samples_per_second"].iloc[-1]
    return {
        "An epoch with a frozen encoder": kgmsa.info(run.parent / "store").sizes["train"] / rate,
        "One text with a loaded `Predictor`": statistics.median(seconds[10:]),
    }


def measure_latencies(preprocess, directory):
    store, run = directory / "store", directory / "run"
    frozen_train_arguments = (
        "train",
        "--data",
        store,
        "--epochs",
        "1",
        "--set",
        "encoder.freeze=true",
        "--out",
    )

    def measure_seconds(*arguments):
        return time_command(*arguments)["seconds"]

    times = {"`--help`": statistics.median(measure_seconds("--help") for _ in range(5))}
    times["`preprocess`"] = measure_seconds("preprocess", *preprocess, "--out", store)
    times |= time_startup_and_checkpoint(store, directory / "stopped")
    times["`train`, one frozen epoch, filling the cache"] = measure_seconds(
        *frozen_train_arguments, run
    )
    times["`evaluate`"] = measure_seconds("evaluate", run)
    times["`predict --text`"] = measure_seconds("predict", run, "--text", TEXT)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return times | pool.apply(time_python_api, [run])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, metavar="CORPORA")
    args = parser.parse_args()
    twitter_options = "--dataset", "twitter2019", "--raw", args.corpora / "twitter2019"
    jobs = {
        "`demo` (generated), MiniLM": ("--dataset", "demo"),
        "Twitter2019, BERT-base": (*twitter_options, "--encoder", "google-bert/bert-base-uncased"),
    }
    with tempfile.TemporaryDirectory() as work_directory:
        times = {
            name: measure_latencies(arguments, Path(work_directory, str(index)))
            for index, (name, arguments) in enumerate(jobs.items())
        }
    small, large = times.values()
    rows = [
        [operation, f"{small[operation]:.3g}", f"{large[operation]:.3g}"] for operation in small
    ]
    results = {"machine": describe_machine(), "seconds": times}
    write_results("waits", results, [format_table(["Seconds, with MMKT", *jobs], rows)])


if __name__ == "__main__":
    main()
