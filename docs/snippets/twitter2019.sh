# [prepare]
kgmsa preprocess --dataset twitter2019
# [train]
kgmsa train
# [small]
kgmsa train --encoder sentence-transformers/all-MiniLM-L6-v2 --epochs 2 --out runs/small
# [evaluate]
kgmsa evaluate runs/twitter2019-mmkt-1 --split valid
kgmsa evaluate runs/twitter2019-mmkt-1 --json
# [compare]
kgmsa train --modalities text --out runs/text-only
kgmsa evaluate runs/text-only --split valid
# [predict]
kgmsa predict runs/twitter2019-mmkt-1 --text "Lovely gridlock again #blessed"
kgmsa predict runs/twitter2019-mmkt-1 --data datasets/twitter2019/processed --out test.csv
# [explain]
kgmsa explain runs/twitter2019-mmkt-1 --text "Lovely gridlock again" --out why.html
# [end]
