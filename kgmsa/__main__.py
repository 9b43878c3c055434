"""Entry point for ``python -m kgmsa``."""

from kgmsa.cli import main

main()
