kgmsa preprocess --dataset table --raw emotions.csv --set reader.task=multilabel --out stores/emotions
kgmsa train --data stores/emotions --out runs/emotions
kgmsa evaluate runs/emotions
kgmsa predict runs/emotions --text "I passed, but the next exam scares me"
