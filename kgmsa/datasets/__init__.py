"""Corpus readers, which convert raw files to records."""

from kgmsa.datasets.reader import Reader

__all__ = ["Reader"]
