import kgmsa
from kgmsa.data import CrossModalEdges, GraphLoader

store = kgmsa.Store(kgmsa.preprocess("demo").path)
graphs = store.dataset("train")

graph = graphs[0]
words = [graph.text[start:end] for start, end in graph["word"].span.tolist()]
edges = graph["word", "evokes", "polarity"]
for (word, node), weight in zip(edges.edge_index.T, edges.edge_weight, strict=True):
    polarity = ("negative", "positive")[graph["polarity"].id[node]]
    print(f"{words[word]} -> {polarity}: {weight:.2f}")

print(next(iter(GraphLoader(graphs, batch_size=4))))
# [edges]
windowed = store.dataset("train", transform=CrossModalEdges(window=0.25))
print(windowed[0]["audio", "attended_by", "token"].edge_index)
# [end]
