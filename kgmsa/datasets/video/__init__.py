"""Readers of the video corpora in their published layouts."""

from kgmsa.datasets.video.corpora import Mosei, Mosi, Sims, SimsV2

__all__ = ["Mosei", "Mosi", "Sims", "SimsV2"]
