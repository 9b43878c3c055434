"""Time and peak memory at MOSEI's sample count, and at ten times that. It needs 15 GB of disk.

    python -m benchmarks.scaling CORPORA [--folder DIR]

CORPORA contains mosei/label.csv, whose transcripts are repeated, with generated frames in MOSEI's
shapes. Training is one epoch of MMKT with a tiny random encoder, so that data handling dominates.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.reporting import describe_machine, format_table, time_command, write_results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, metavar="CORPORA")
    parser.add_argument("--folder", help="parent directory for temporary files")
    args, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(dir=args.folder) as work_directory:
        store, run, encoder = (Path(work_directory, name) for name in ("store", "run", "encoder"))
        program = "import sys, kgmsa.testing as t; t.write_tiny_encoder(sys.argv[1])"
        subprocess.run([sys.executable, "-c", program, encoder], check=True)
        dataset_options = (
            "--dataset",
            "benchmarks.repeated:RepeatedMosei",
            "--raw",
            args.corpora / "mosei",
        )
        for repeat_count in 1, 10:
            options = "--out", store, "--encoder", encoder, "--set", f"reader.times={repeat_count}"
            train_options = "--data", store, "--out", run, "--epochs", "1", "--set", "batch_size=64"
            results[f"{repeat_count}× MOSEI"] = {
                "preprocess": time_command("preprocess", *dataset_options, *options),
                "train": time_command("train", *train_options),
                "evaluate": time_command("evaluate", run),
            }
            shutil.rmtree(store), shutil.rmtree(run)
    rows = [
        [f"`{subcommand}`", *(_format_usage(commands[subcommand]) for commands in results.values())]
        for subcommand in ("preprocess", "train", "evaluate")
    ]
    sections = [format_table(["Time, peak memory", *results], rows)]
    write_results("scaling", {"machine": describe_machine(), "commands": results}, sections)


def _format_usage(usage):
    return f"{usage['seconds']:.0f} s, {usage['peak_bytes'] / 1e9:.2f} GB"


if __name__ == "__main__":
    main()
