kgmsa preprocess --dataset demo
# [compare]
kgmsa compare --models mmkt,kd-msa --seeds 2 --out studies/models
# [folds]
kgmsa compare --models text,concat --folds 2 --seeds 1 --out studies/folds
# [ablate]
kgmsa ablate --model kd-msa --seeds 1 --out studies/kd-msa
# [suite]
kgmsa ablate --model mmkt --suite suite.yaml --seeds 1 --validation-only --out studies/mine
# [tune]
kgmsa tune --model mmkt --space space.yaml --trials 2 --out studies/search
kgmsa train --config studies/search/best.yaml --out runs/best
# [jobs]
kgmsa compare --models mmkt,kd-msa --seeds 2 --jobs 4 --out studies/models
# [robustness]
kgmsa evaluate runs/best --robustness
# [end]
