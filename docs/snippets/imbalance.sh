# [weights]
kgmsa preprocess --dataset table --raw feedback.csv --out stores/feedback
kgmsa train --data stores/feedback --set class_weights=balanced --out runs/weighted
kgmsa evaluate runs/weighted
# [loss]
kgmsa train --data stores/feedback --set model.loss=margin_loss:compute_loss --out runs/margin
kgmsa evaluate runs/margin --allow-code
# [end]
