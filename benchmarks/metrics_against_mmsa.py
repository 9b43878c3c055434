"""Check kgmsa's metrics against MMSA 2.2.1's implementation, on every boundary value.

    python benchmarks/metrics_against_mmsa.py [--trials 200]

MMSA is installed without its dependencies into a temporary directory, and only its metrics module
is run. It rounds to four decimals, so a difference of 0.00005 is agreement.
"""

import argparse
import itertools
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from kgmsa.metrics import score
from kgmsa.schema import Task

REQUIREMENT = "MMSA==2.2.1"
#: MMSA's rounding, plus a margin for its float32 sums.
TOLERANCE = 5.1e-5
BOUNDARIES = (0, 0.1, 0.5, 0.7, 1, 1.01, 1.5, 2, 2.5, 3, 3.5)
SCALES: dict[str, Literal["mosi", "sims"]] = {"MOSI": "mosi", "MOSEI": "mosi", "SIMS": "sims"}
MMSA_NAMES = {
    "mae": "MAE",
    "corr": "Corr",
    "acc2_non0": "Non0_acc_2",
    "f1_non0": "Non0_F1_score",
    "acc2_has0": "Has0_acc_2",
    "f1_has0": "Has0_F1_score",
    "f1": "F1_score",
    **{f"acc{bins}": f"Mult_acc_{bins}" for bins in (2, 3, 5, 7)},
}


def load_mmsa_metrics() -> Any:
    """Return MMSA's regression scorer."""
    with tempfile.TemporaryDirectory() as directory:
        install = ["install", "--quiet", "--no-deps", "--target", directory, REQUIREMENT]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        module = runpy.run_path(str(Path(directory, "MMSA", "utils", "metricsTop.py")))
    return module["MetricsTop"]("regression")


def build_boundary_pairs() -> np.ndarray:
    """Pair every boundary, in both precisions, and its float32 neighbours with every other."""
    double_precision = np.array([sign * value for value in BOUNDARIES for sign in (-1.0, 1.0)])
    single_precision = double_precision.astype(np.float32)
    neighbours = [np.nextafter(single_precision, np.float32(end)) for end in (-9, 9)]
    values = np.concatenate([double_precision, single_precision, *neighbours])
    return np.array(list(itertools.product(values, repeat=2)))


def build_trials(trial_count: int) -> list[np.ndarray]:
    """Return ``[N, 2]`` arrays of labels and predictions that cover every boundary pair."""
    rng = np.random.default_rng(0)
    # Small sets, so that one sample in the wrong bin far exceeds the tolerance.
    chunks = np.array_split(rng.permutation(build_boundary_pairs()), trial_count)
    return [np.concatenate([chunk, rng.normal(0, 1.5, (50, 2))]) for chunk in chunks]


def compute_differences(mmsa: Any, corpus: str, pairs: np.ndarray) -> dict[str, float]:
    """Return the absolute difference between each kgmsa metric and MMSA's."""
    labels, predictions = pairs[:, 0], pairs[:, 1].astype(np.float32)
    actual = score(Task(scale=SCALES[corpus]), labels, predictions)
    expected = mmsa.getMetics(corpus)(torch.tensor(predictions), torch.tensor(labels).float())
    return {name: abs(value - expected[MMSA_NAMES[name]]) for name, value in actual.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200)
    trial_sets = build_trials(parser.parse_args().trials)
    mmsa = load_mmsa_metrics()
    sample_count = sum(map(len, trial_sets))
    print(f"{len(trial_sets)} sets, {sample_count} samples; largest difference from {REQUIREMENT}")
    all_match = True
    for corpus in SCALES:
        results = [compute_differences(mmsa, corpus, pairs) for pairs in trial_sets]
        for name in results[0]:
            max_difference = np.max([result[name] for result in results])
            all_match &= bool(max_difference <= TOLERANCE)
            print(f"{corpus:6}{name:10} {max_difference:.6f}")
    print("all equal to MMSA's four decimals" if all_match else "DIFFERENT")
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
