"""Time kgmsa's models against MMSA's Self-MM, their reference implementations, and the roofline.

    python -m benchmarks.speed CORPORA [--corpora mosi ...] [--device cuda]

CORPORA contains mosi/, mosei/ and sims/ with MMSA's label.csv, twitter2019/, and MOSI's clip times
in samples/mosi_segment_times.csv (start, end, video, clip, label). A group's implementations are
in memory together, which takes about 23 GB. The results are written after each corpus.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.reporting import describe_machine, write_results
from benchmarks.speed import self_mm
from benchmarks.speed.implementations import Job
from benchmarks.speed.report import format_report
from benchmarks.speed.roofline import measure_flops_per_second
from benchmarks.speed.rounds import SPAWN_CONTEXT, time_group
from benchmarks.speed.whole_run import time_whole_run
from benchmarks.speed.workloads import SHAPES, prepare_workload
from kgmsa.utils.device import DeviceConfig

KGMSA_MODELS = "mmkt", "kd-msa"
#: A group's implementations run in alternation, so that varying machine load affects them equally.
GROUPS = ("self-mm", "mmkt", "kd-msa", "self-mm-equal"), ("plain-mmkt", "plain-kd-msa")


def time_corpus(corpus, args, work_directory, device_config):
    with SPAWN_CONTEXT.Pool(1) as pool:  # a child inherits its parent's peak memory
        pool.apply(prepare_workload, (corpus, args.corpora_directory, work_directory))
    scale, results = 1 if device_config.device.type == "cpu" else 8, {}
    for group in GROUPS if corpus in SHAPES else [KGMSA_MODELS]:
        names = [name for name in group if name not in args.skip]
        jobs = [Job(name, corpus, work_directory, args.device, scale) for name in names]
        results |= time_group(jobs, args.repeats)
    default_count = 0 if device_config.device.type == "cpu" else 3
    run_count = default_count if args.whole_runs is None else args.whole_runs
    names = [name for name in ("self-mm", *KGMSA_MODELS) if name in results]
    for _ in range(run_count if corpus == "mosi" else 0):
        for name in names:
            seconds = time_whole_run(name, corpus, work_directory, str(device_config.device))
            print(f"{corpus} {name} whole run: {seconds:.1f} s", file=sys.stderr)
            results[name].setdefault("whole_run_seconds", []).append(seconds)
    return results


def main():
    corpus_names = [*SHAPES, "twitter2019"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora_directory", type=Path, metavar="CORPORA")
    parser.add_argument("--corpora", nargs="+", choices=corpus_names, default=corpus_names)
    parser.add_argument("--skip", nargs="+", choices=sum(GROUPS, ()), default=[], metavar="NAME")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--whole-runs", type=int, metavar="COUNT", help="timed on MOSI; default: 3 on a GPU, else 0"
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds after one warm-up")
    parser.add_argument("--work", type=Path, help="cache directory for the stores and MMSA")
    parser.add_argument("--out", type=Path, help="default: benchmarks/timings/speed-DEVICE")
    args = parser.parse_args()

    os.environ["TQDM_DISABLE"] = "1"
    device_config = DeviceConfig.resolve(args.device)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = args.work or Path(temporary_directory)
        self_mm.install_mmsa(work_directory / "mmsa")
        results = {"machine": describe_machine(args.device) | {"MMSA": self_mm.VERSION}}
        results["flops_a_second"] = measure_flops_per_second(device_config)
        results["corpora"] = {}
        for name in args.corpora:
            results["corpora"][name] = time_corpus(name, args, work_directory, device_config)
            write_results(
                args.out or f"speed-{device_config.device.type}", results, format_report(results)
            )


if __name__ == "__main__":
    main()
