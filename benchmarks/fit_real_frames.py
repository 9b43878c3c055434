"""Check that both models can fit real audio and vision frames when the text is blank.

    python benchmarks/fit_real_frames.py MOSI_FILE [--epochs 20]

Every clip is used for both training and evaluation, so this measures capacity, not accuracy.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import kgmsa
from kgmsa.datasets.video import Mosi
from kgmsa.registry import READERS


class BlankTextMosi(Mosi):
    standard_sizes = None

    def read(self, raw):
        corpus = super().read(raw)
        records = [
            dataclasses.replace(record, id=f"{split} {record.id}", text="", split=split)
            for record in corpus.records
            for split in ("train", "valid")
        ]
        return dataclasses.replace(corpus, records=records)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    READERS.register("blank-text", BlankTextMosi)
    with tempfile.TemporaryDirectory() as directory:
        store = kgmsa.preprocess(
            "blank-text", args.file, Path(directory, "store"), encoder=args.encoder
        ).path
        for model in "mmkt", "kd-msa":
            settings = {"patience": args.epochs}
            run = kgmsa.train(
                store, model, Path(directory, model), epochs=args.epochs, set=settings
            ).path
            correlation = kgmsa.evaluate(run, split="train").metrics["corr"]
            print(f"{model}: training correlation {correlation:.3f}", flush=True)


if __name__ == "__main__":
    main()
