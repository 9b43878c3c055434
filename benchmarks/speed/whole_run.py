"""Time an end-to-end training run, from process start to exit.

As a script, this module is the process that trains Self-MM.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.speed import self_mm

#: Both models' default on MOSI.
EPOCHS = 8


def time_whole_run(implementation, corpus, work_directory, device):
    """Return the seconds for imports, loading, training, validation and saving the best weights."""
    with tempfile.TemporaryDirectory(dir=work_directory) as output_directory:
        if implementation == "self-mm":
            arguments = [__name__, corpus, work_directory, device, output_directory]
        else:
            store = work_directory / corpus
            arguments = ["kgmsa", "train", "--data", store, "--model", implementation]
            arguments += ["--device", device, "--out", output_directory]
            arguments += ["--set", f"patience={EPOCHS}"]  # early stopping would shorten the run
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


class _EpochLimit:
    """Replaces MMSA's ``early_stop``, to which it compares after each epoch, and ends the run."""

    epoch_count = 0

    def __le__(self, _):
        self.epoch_count += 1
        if self.epoch_count == EPOCHS:
            sys.exit()  # before MMSA scores the test split, which `kgmsa train` does not do
        return False


def train_self_mm(corpus, work_directory, device, output_directory):
    mmsa, args = self_mm.configure_mmsa(corpus, Path(work_directory), torch.device(device))
    args.update(early_stop=_EpochLimit(), model_save_path=Path(output_directory) / "weights.pth")
    args.update(cur_seed=1)
    mmsa.setup_seed(0)
    mmsa._run(args, self_mm.WORKER_COUNT)


if __name__ == "__main__":
    train_self_mm(*sys.argv[1:])
