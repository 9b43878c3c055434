"""Graph building, the store, the loader, and transforms."""

from kgmsa.data.builder import GraphBuilder
from kgmsa.data.connect import ConnectNodeTypes
from kgmsa.data.dataset import GraphDataset
from kgmsa.data.loader import GraphLoader
from kgmsa.data.perturbations import DropFrames, NoiseFrames, RemoveModality, ShuffleModality
from kgmsa.data.sentic_transforms import RelatedWords, SenticMoods
from kgmsa.data.store import Store
from kgmsa.data.transforms import CrossModalEdges, TemporalEdges

__all__ = [
    "ConnectNodeTypes",
    "CrossModalEdges",
    "DropFrames",
    "GraphBuilder",
    "GraphDataset",
    "GraphLoader",
    "NoiseFrames",
    "RelatedWords",
    "RemoveModality",
    "SenticMoods",
    "ShuffleModality",
    "Store",
    "TemporalEdges",
]
