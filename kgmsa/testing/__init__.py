"""Toy data, a tiny encoder and contract checks, for tests of kgmsa and of its extensions."""

from kgmsa.testing.contracts import check_model, toy_targets
from kgmsa.testing.encoder import write_tiny_encoder
from kgmsa.testing.mmsa_files import write_mmsa_file
from kgmsa.testing.toys import toy_graphs, toy_model, toy_records

__all__ = [
    "check_model",
    "toy_graphs",
    "toy_model",
    "toy_records",
    "toy_targets",
    "write_mmsa_file",
    "write_tiny_encoder",
]
