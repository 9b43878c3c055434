kgmsa preprocess --dataset demo --out stores/demo
kgmsa preprocess --dataset table --raw feedback.csv --out stores/feedback
# [fine-tune]
kgmsa train --data stores/demo --out runs/demo
kgmsa train --data stores/feedback --init-from runs/demo --out runs/fine-tuned
# [end]
