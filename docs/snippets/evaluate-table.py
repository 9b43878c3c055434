import pandas as pd

import kgmsa

run = kgmsa.train(kgmsa.preprocess("table", "feedback.csv"), "text", epochs=1)

# [evaluate]
table = pd.DataFrame({"review": ["Works well", "The lid broke"], "label": ["happy", "unhappy"]})
print(kgmsa.evaluate(run, input=table, columns={"text": "review"}))
