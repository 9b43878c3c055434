"""Measure the time and peak memory of `predict --input` as the table grows.

    python -m benchmarks.long_table RUN TABLE [--rows 1 10000 100000]

The rows are drawn at random from the `text` column of TABLE, a CSV file.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

from benchmarks.large_file import report_command


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 10_000, 100_000])
    args = parser.parse_args()
    with args.table.open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    random.seed(0)
    with tempfile.TemporaryDirectory() as directory:
        table, out = Path(directory, "table.csv"), Path(directory, "predictions.csv")
        for row_count in args.rows:
            with table.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerow(["id", "text"])
                csv.writer(file).writerows(
                    (f"r{index}", random.choice(texts)) for index in range(row_count)
                )
            print(f"{row_count:,} rows, ", end="", flush=True)
            report_command("predict", args.run, "--input", table, "--out", out)


if __name__ == "__main__":
    main()
