"""Compare KD-MSA's label-free modality weights on a store's validation split.

    python benchmarks/weight_schemes.py STORE [--epochs 3] [--seeds 0 1 2] [--set model.k=5]

On the demo corpus it also counts how often the label-determining modality has the top weight.
"""

import argparse
import tempfile

import pandas as pd

import kgmsa

SCHEMES = {
    "equal": ["model.weights=equal"],
    "consensus": ["model.weights=consensus", "model.train_on_label_weights=false"],
    "gate": ["model.weights=gate", "model.train_on_label_weights=false"],
    "consensus-label": ["model.weights=consensus", "model.train_on_label_weights=true"],
    "gate-label": ["model.weights=gate", "model.train_on_label_weights=true"],
}


def evaluate_scheme(args, scheme, seed):
    with tempfile.TemporaryDirectory() as directory:
        settings = [*SCHEMES[scheme], *args.set]
        run = kgmsa.train(
            args.store, "kd-msa", directory, epochs=args.epochs, seed=seed, set=settings
        )
        row = dict(list(run.validation.items())[:2])
        if run.dataset == "demo" and scheme != "equal":
            table = kgmsa.predict(directory, data=args.store, split="valid").table
            top_modality = table.filter(like="weight_").idxmax(axis=1).str.removeprefix("weight_")
            row["top_modality_accuracy"] = (
                top_modality == table["id"].str.split("-").str[-1]
            ).mean()
    print(scheme, seed, row, flush=True)
    return {"scheme": scheme} | row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES, choices=SCHEMES)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    rows = [evaluate_scheme(args, scheme, seed) for seed in args.seeds for scheme in args.schemes]
    print(pd.DataFrame(rows).groupby("scheme", sort=False).agg(["mean", "std"]).round(4))


if __name__ == "__main__":
    main()
