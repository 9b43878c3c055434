"""The ``kgmsa list`` command."""

import kgmsa
from kgmsa.cli.output import print_result


def list_resources() -> None:
    """List the datasets, models and layers, and the working directory's stores and runs."""
    print_result(kgmsa.list())
