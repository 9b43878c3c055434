kgmsa preprocess --dataset demo
kgmsa train --epochs 3 --out runs/first
kgmsa evaluate runs/first
kgmsa predict runs/first --text "honestly the film was wonderful"
