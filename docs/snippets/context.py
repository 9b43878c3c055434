import kgmsa
from kgmsa import Record

# Generated dialogues: the same reply is sarcastic only after bad news.
news = {"sarcastic": "the train is terrible today", "sincere": "the train is superb today"}
splits = ["train"] * 64 + ["valid"] * 8 + ["test"] * 8
rows = [
    Record(f"{label}-{index}", f"wonderful {index}", split, label, context=["hello", turn])
    for index, split in enumerate(splits)
    for label, turn in news.items()
]
store = kgmsa.preprocess("table", rows, "stores/dialogues")
run = kgmsa.train(store.path, epochs=3)

predictor = kgmsa.Predictor(run.path)
print(predictor(text="wonderful", context=["hello", "the train is terrible today"]).table)
print(kgmsa.explain(run.path, "wonderful", context="the train is terrible today").words)
