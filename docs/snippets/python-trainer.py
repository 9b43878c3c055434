import kgmsa
from kgmsa.models import MMKT
from kgmsa.training import Trainer

store = kgmsa.Store(kgmsa.preprocess("demo").path)
model = MMKT.from_store(store)

trainer = Trainer(model, store.dataset("train"), store.dataset("valid"), epochs=3, batch_size=16)
result = trainer.fit()
print(result.best_epoch, result.validation)
print(trainer.predict(store.dataset("test")))
