import torch
from torch_geometric.nn import MessagePassing

import kgmsa
from kgmsa.models import MMKT


class MeanConv(MessagePassing):
    def __init__(self, channels):
        super().__init__(aggr="mean")
        self.linear = torch.nn.Linear(channels, channels)

    def forward(self, x, edge_index):
        return x + self.propagate(edge_index, x=self.linear(x))


class ClipAudio:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, data):
        data["audio"].x = data["audio"].x.clamp(-self.limit, self.limit)
        return data


store = kgmsa.preprocess("demo")
settings = {"model.knowledge": MeanConv, "transforms": [ClipAudio(limit=3.0)]}
run = kgmsa.train(store, MMKT, epochs=1, set=settings)

kgmsa.register(MeanConv, ClipAudio)  # needed only in another process
print(kgmsa.evaluate(run))
