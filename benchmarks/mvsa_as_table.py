"""Write MVSA-Single as a user's table of texts, image paths and class names.

    python benchmarks/mvsa_as_table.py DIRECTORY TABLE.csv

The table includes the built-in reader's split, so `--dataset table` must reproduce its metrics.
"""

import argparse
import csv
import os
from pathlib import Path

from kgmsa.datasets.mvsa_single import CLASSES, MvsaSingle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("table", type=Path)
    args = parser.parse_args()
    with args.table.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "image", "label", "split"])
        for record in MvsaSingle().read(args.directory).records:
            image = os.path.relpath(record.image, args.table.parent)
            writer.writerow([record.id, record.text, image, CLASSES[record.label], record.split])


if __name__ == "__main__":
    main()
