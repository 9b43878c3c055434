import kgmsa

store = kgmsa.preprocess("demo")
run = kgmsa.train(store.path, "mmkt", epochs=3, set={"model.dropout": 0.2})
print(kgmsa.evaluate(run.path).metrics["mae"])

predictor = kgmsa.Predictor(run.path)  # loads once, and is cheap to call again
print(predictor(["honestly the meal was superb", "believe me the trip was dull"]).table)
