import lightning
import torch
from torch_geometric.nn import RGCNConv

import kgmsa
from kgmsa.data import GraphLoader
from kgmsa.models import MMKT, Targets


class SentimentModule(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model.loss(self.model(batch), Targets.from_batch(batch))

    def validation_step(self, batch):
        error = (self.model(batch).scores.squeeze(1) - batch.y).abs().mean()
        self.log("valid_mae", error, batch_size=batch.num_graphs)

    def configure_optimizers(self):
        pretrained = self.model.sequences.encoder
        pretrained_parameters = set(pretrained.parameters())
        others = [p for p in self.parameters() if p not in pretrained_parameters]
        groups = [{"params": pretrained.parameters(), "lr": 1e-4}, {"params": others}]
        return torch.optim.AdamW(groups, lr=1e-3)


store = kgmsa.Store(kgmsa.preprocess("demo").path)
module = SentimentModule(MMKT.from_store(store, knowledge=RGCNConv))
trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(
    module,
    GraphLoader(store.dataset("train"), batch_size=32, shuffle=True),
    GraphLoader(store.dataset("valid"), batch_size=64),
)
print(f"validation MAE {trainer.callback_metrics['valid_mae']:.3f}")
