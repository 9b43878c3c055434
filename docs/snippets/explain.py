"""Explain a stored sample: python explain.py RUN STORE"""

import sys

from torch_geometric.explain import Explainer, GNNExplainer

import kgmsa
from kgmsa.explanations import ExplainerAdapter

run, store = sys.argv[1:]
predictor = kgmsa.Predictor(run, precision="fp32")
graphs = predictor.graphs_in(kgmsa.Store(store), "valid")

# The page's contents, as tables and figures.
explanation = kgmsa.explain(run, data=store, id=graphs.ids[0])
print(explanation.words.nlargest(3, "attribution"))
print(list(explanation.figures))

# PyG's explainer, on the same sample.
adapter = ExplainerAdapter(predictor.model, graphs[0])
explainer = Explainer(
    adapter, GNNExplainer(epochs=30), "model", adapter.model_config, edge_mask_type="object"
)
masks = explainer(adapter.x_dict, adapter.edge_index_dict).edge_mask_dict
for edge_type, mask in masks.items():
    print(edge_type, f"{len(mask)} edges, mean mask {mask.mean():.2f}")
