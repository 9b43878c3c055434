import numpy as np

import kgmsa
from kgmsa.data import TemporalEdges
from kgmsa.explanations import draw_graph

store = kgmsa.Store(kgmsa.preprocess("demo").path)
run = kgmsa.train(store.path, epochs=1)

# [predict]
predictor = kgmsa.Predictor(run.path)
frames = np.random.default_rng(0).normal(size=(40, store.inputs["audio"].width))
records = [kgmsa.Record("a", "a wonderful film", audio=frames), kgmsa.Record("b", "so dull")]
predictions = predictor(records, embeddings=True)
print(predictions.table)
print("embeddings", predictions.embeddings.shape)

# [draw]
graph = store.dataset("train", TemporalEdges(reach=2))[0]
draw_graph(graph).savefig("graph.png")
