kgmsa preprocess --dataset mosei --raw corpora/mosei/label.csv --encoder FacebookAI/roberta-base --out stores/mosei
