import pandas as pd

import kgmsa

columns = ["text", "context", "aspect", "label", "text_label"]
train = [
    ("Nice screen, poor battery", "How is the phone?", "screen", "happy", "happy"),
    ("Nice screen, poor battery", "How is the phone?", "battery", "unhappy", "unhappy"),
]
valid = [
    ("Oh, great", "The case has cracked", "case", "unhappy", "happy"),
    ("Oh, great", "The case is free", "case", "happy", "happy"),
]
tables = {
    "train": pd.DataFrame(train, columns=columns),
    "valid": pd.DataFrame(valid, columns=columns),
}
print(kgmsa.preprocess("table", tables, "stores/aspects", columns={"target": "aspect"}))
