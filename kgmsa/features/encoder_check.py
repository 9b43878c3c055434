"""Shared parts of the load-time check that an encoder's output is independent of its batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kgmsa.errors import ConfigError

#: Relative tolerances, in machine epsilons. A different input shape changes the summation order.
OTHER_SHAPE_TOLERANCE, SAME_SHAPE_TOLERANCE = 1000, 10


@contextmanager
def enter_check_mode(network: nn.Module, name: str) -> Iterator[None]:
    """Run ``network`` in eval mode at full precision, then restore its mode and the global RNGs.

    Transformers raises ``ValueError`` if an architecture requires other inputs, which becomes a
    ``ConfigError``. Any other exception keeps its type, and gets a note that contains ``name``.
    """
    device = next(network.parameters()).device
    modes = {module: module.training for module in network.modules()}
    cpu_matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    matmul_precision = cpu_matmul.fp32_precision
    network.eval()
    # set_float32_matmul_precision("medium") would round to bfloat16 and fail the tolerances.
    cpu_matmul.fp32_precision = "ieee"
    try:
        with (
            torch.random.fork_rng(
                [] if device.type == "cpu" else [device], device_type=device.type
            ),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    except ValueError as error:
        raise ConfigError(f"{name} rejects its input ({error}); use another model") from error
    except ConfigError:
        raise
    except Exception as error:
        error.add_note(f"the forward pass of {name} failed")
        raise
    finally:
        cpu_matmul.fp32_precision = matmul_precision
        for module, is_training in modes.items():
            module.training = is_training


def is_close(actual: Tensor, expected: Tensor, tolerance: int) -> bool:
    """Return whether the maximum error is at most ``tolerance * eps * expected.abs().max()``."""
    max_error = tolerance * torch.finfo(expected.dtype).eps * expected.abs().max()
    return bool((actual - expected).abs().max() <= max_error)


def check_deterministic(first_output: Tensor, second_output: Tensor, name: str) -> None:
    """Raise ``ConfigError`` unless two outputs for the same input are finite and equal."""
    if not first_output.isfinite().all():
        raise ConfigError(f"{name} returns NaN or infinite values; use another model")
    if not is_close(second_output, first_output, SAME_SHAPE_TOLERANCE):
        raise ConfigError(
            f"{name} is not deterministic: two calls in eval mode with the same input return "
            "different outputs; use another model"
        )
