"""Write a benchmark's results as JSON, and as the Markdown that the docs include."""

import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

TIMINGS = Path(__file__).with_name("timings")


def time_command(*arguments):
    """Return a kgmsa command's time and peak RSS. It inherits the caller's RSS, so avoid torch."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "kgmsa", *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"kgmsa {arguments[0]} failed with exit code {os.waitstatus_to_exitcode(status)}")
    return {"seconds": time.perf_counter() - start, "peak_bytes": usage.ru_maxrss * 1024}


def describe_machine(device="auto"):
    """Describe the hardware and the versions."""
    import torch

    from kgmsa.utils.device import DeviceConfig

    device_config = DeviceConfig.resolve(device)
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    name = f"{os.cpu_count()} cores of {processor}"
    if device_config.device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device_config.device)}, with {name}"
    packages = "torch", "torch-geometric", "transformers"
    environment = {
        "hardware": name,
        "precision": device_config.precision,
        "Python": platform.python_version(),
    }
    return environment | {package: version(package) for package in packages}


def format_table(header, rows):
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_results(name, results, sections):
    """Write ``name.json`` and ``name.md``, in ``TIMINGS`` unless ``name`` is a ``Path``."""
    path = TIMINGS / name if isinstance(name, str) else name
    hardware, precision, *versions = results["machine"].items()
    versions = ", ".join(f"{package} {number}" for package, number in versions)
    page = "\n\n".join([f"Measured on {hardware[1]}, in {precision[1]}; {versions}.", *sections])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    path.with_suffix(".md").write_text(page + "\n", "utf-8")
    print(page)
