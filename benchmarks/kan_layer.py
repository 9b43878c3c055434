"""Time a KAN layer's forward and backward pass: pykan against KANLinear, eager and fused.

    python benchmarks/kan_layer.py [--device cuda] [--rows 8192]

"First call" includes compilation.
Point TORCHINDUCTOR_CACHE_DIR at an empty directory for a cold cache.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from kgmsa.errors import KgmsaError
from kgmsa.nn.kan.kan_linear import KANLinear
from kgmsa.utils.logging import logger

Implementation = Callable[[Tensor], Tensor]


def build_implementations(layer: KANLinear) -> dict[str, Implementation]:
    """Return equivalent implementations of ``layer`` by name, with the baseline first."""
    implementations: dict[str, Implementation] = {
        "eager": layer,
        "fused": copy.deepcopy(layer).fuse(),
    }
    try:
        pykan_layer = layer.to_pykan()
    except KgmsaError as error:
        logger.info(f"Skipping pykan: {error}")
        return implementations
    return {"pykan": lambda x: pykan_layer(x)[0], **implementations}


def time_step(implementation: Implementation, x: Tensor, bf16: bool) -> float:
    """Return the duration of one forward and backward pass, in milliseconds."""
    x = x.detach().requires_grad_()
    synchronize_device(x.device)
    start = time.perf_counter()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
        y = implementation(x)
    y.backward(torch.ones_like(y))
    synchronize_device(x.device)
    return 1000 * (time.perf_counter() - start)


def synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def print_rows(
    implementations: dict[str, Implementation], x: Tensor, bf16: bool, args: argparse.Namespace
) -> None:
    """Print one row per implementation, with its speed-up over the first at the same precision."""
    baseline = None
    for name, implementation in implementations.items():
        repeats = args.pykan_repeats if name == "pykan" else args.repeats
        first_call_time, *later_times = (
            time_step(implementation, x, bf16) for _ in range(1 + args.warmup + repeats)
        )
        times = later_times[args.warmup :]
        median = statistics.median(times)
        baseline = baseline or median
        print(
            f"| {name} | {'bf16' if bf16 else 'fp32'} | {median:.2f} "
            f"| {min(times):.2f} to {max(times):.2f} | {baseline / median:.1f}x "
            f"| {first_call_time:.0f} |",
            flush=True,
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--in-features", type=int, default=128)
    parser.add_argument("--out-features", type=int, default=128)
    parser.add_argument("--warmup", type=int, default=2, help="untimed calls after the first")
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--pykan-repeats", type=int, default=5, help="each takes seconds on a CPU")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    implementations = build_implementations(
        KANLinear(args.in_features, args.out_features).to(args.device)
    )
    x = torch.randn(args.rows, args.in_features, device=args.device)
    device_name = torch.cuda.get_device_name(x.device) if x.is_cuda else args.device
    print(
        f"{args.rows} x {args.in_features} -> {args.out_features}, forward and backward; "
        f"{device_name}, {torch.get_num_threads()} threads, torch {torch.__version__}\n"
    )
    print("| Implementation | Precision | Median, ms | Range, ms | Speed-up | First call, ms |")
    print("|---|---|---|---|---|---|")
    for bf16 in (False, True):
        print_rows(implementations, x, bf16, args)


if __name__ == "__main__":
    main()
