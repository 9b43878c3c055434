kgmsa preprocess --dataset demo
# [train]
kgmsa train --model hetero-gnn --set model.conv=SAGEConv
# [layer]
kgmsa train --model hetero-gnn --set model.conv=typed_mean:TypedMean
# [end]
