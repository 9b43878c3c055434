kgmsa preprocess --dataset sims --raw corpora/sims/label.csv --encoder google-bert/bert-base-chinese --out stores/sims
