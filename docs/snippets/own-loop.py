import torch
from torch_geometric.nn import HGTConv

import kgmsa
from kgmsa.data import ConnectNodeTypes, GraphLoader
from kgmsa.models import NodeEncoder

store = kgmsa.Store(kgmsa.preprocess("demo").path)
train = GraphLoader(store.dataset("train", ConnectNodeTypes()), batch_size=32, shuffle=True)
valid = GraphLoader(store.dataset("valid", ConnectNodeTypes()), batch_size=64)


class HGT(torch.nn.Module):
    def __init__(self, channels=64):
        super().__init__()
        self.encoder = NodeEncoder.from_store(store, channels)
        self.conv = HGTConv(channels, channels, self.encoder.metadata(), heads=2)
        self.head = torch.nn.Linear(channels, 1)

    def forward(self, batch):
        x_dict = self.conv(self.encoder(batch), batch.edge_index_dict)
        return self.head(x_dict["sample"].relu()).squeeze(1)


model = HGT()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for epoch in range(3):
    model.train()
    for batch in train:
        optimizer.zero_grad()
        torch.nn.functional.l1_loss(model(batch), batch.y).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        errors = torch.cat([model(batch) - batch.y for batch in valid])
    print(f"epoch {epoch}: validation MAE {errors.abs().mean():.3f}")
