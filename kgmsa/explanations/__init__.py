"""Explanations of single predictions, reports on whole splits, and drawings of graphs."""

from kgmsa.explanations.adapter import ExplainerAdapter
from kgmsa.explanations.explanation import Explanation
from kgmsa.explanations.graph_figure import draw_graph
from kgmsa.explanations.kan import kan_curves, pykan_excerpt
from kgmsa.explanations.report import SplitReport
from kgmsa.explanations.sample import Sample
from kgmsa.explanations.words import word_attributions

__all__ = [
    "ExplainerAdapter",
    "Explanation",
    "Sample",
    "SplitReport",
    "draw_graph",
    "kan_curves",
    "pykan_excerpt",
    "word_attributions",
]
