"""Measure peak memory on a generated MMSA file of MOSEI's full size. It needs 11 GB of disk.

python -m benchmarks.large_file [--folder DIR]
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

from benchmarks.reporting import time_command


def generate_inputs(directory):
    from kgmsa.testing import write_mmsa_file, write_tiny_encoder

    write_tiny_encoder(directory / "encoder")
    write_mmsa_file(
        directory / "generated.pkl", "mosei", (16_326, 1_871, 4_659), "audio", full=True
    )


def report_command(*arguments):
    usage = time_command(*arguments)
    print(f"{arguments[0]}: {usage['seconds']:.0f} s, peak {usage['peak_bytes'] / 1e9:.2f} GB")


def get_size_gb(paths):
    return sum(path.stat().st_size for path in paths) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="parent directory for temporary files")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as temporary_directory:
        directory = Path(temporary_directory)
        # A child inherits its parent's peak RSS, so generate the file in a separate process.
        generator = multiprocessing.Process(target=generate_inputs, args=[directory])
        generator.start()
        generator.join()
        raw, store = directory / "generated.pkl", directory / "store"
        print(f"file: {get_size_gb([raw]):.2f} GB")
        options = "--raw", raw, "--out", store, "--encoder", directory / "encoder"
        report_command("preprocess", "--dataset", "mosei", *options)
        print(f"store: {get_size_gb(store.rglob('*.npy')):.2f} GB")


if __name__ == "__main__":
    main()
