"""Print a command's result. The imports are lazy to keep ``--help`` fast."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kgmsa.experiments.runner import Study
    from kgmsa.experiments.tuning import Tuning


def print_result(result: object) -> None:
    """Print ``result`` on standard output."""
    from kgmsa.utils import logging

    logging.print_result(result)


def print_experiment(result: "Study | Tuning") -> None:
    """Print ``result``, then raise ``RunError`` if any of its runs failed."""
    from kgmsa.experiments.workspace import create_failure_error

    print_result(result)
    if result.failures:
        raise create_failure_error(result.failures, result.path)
