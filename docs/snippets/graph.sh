# [lexicon]
kgmsa preprocess --dataset demo \
    --set knowledge.lexicon=lexicon.csv --set knowledge.exclusions=exclusions.txt
# [edges]
kgmsa train --set edges.explicit=true   # complete edges, written out
kgmsa train --set edges.window=0.25     # only nodes within a quarter of the clip
# [end]
