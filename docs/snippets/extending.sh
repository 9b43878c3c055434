kgmsa preprocess --dataset demo
# [stock]
kgmsa train --set model.knowledge=GATv2Conv --set model.knowledge_options.heads=2
kgmsa train --model kd-msa --set model.fusion=TransformerConv --set model.readout=max
# [layer]
kgmsa train --set model.knowledge=gated_conv:GatedConv --out runs/gated
kgmsa predict runs/gated --allow-code --text "honestly the film was wonderful"
# [transforms]
kgmsa train --model kd-msa --set "transforms=[{name: temporal-edges, reach: 2}]"
kgmsa train --set "transforms=[moods, related-words]"
# [edges]
kgmsa train --set transforms=nearby_words:NearbyWords --set model.knowledge=attention
# [model]
kgmsa train --model weighted_sum:WeightedSum --set model.channels=32
# [reader]
kgmsa preprocess --dataset reviews:Reviews --raw reviews.csv \
    --set knowledge.lexicon=reviews:Slang
kgmsa train --data datasets/Reviews/processed
# [end]
