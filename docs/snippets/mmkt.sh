kgmsa preprocess --dataset demo
# [ablations]
kgmsa train --set model.fusion=concat                              # MMKT-T
kgmsa train --set model.knowledge=none                             # MMKT-K
kgmsa train --set model.fusion=concat --set model.knowledge=none   # MMKT-KT
kgmsa train --modalities text                                      # T
kgmsa train --modalities text,audio                                # T+A
kgmsa train --modalities text,vision                               # T+V
# [printed]
kgmsa preprocess --dataset demo --set cleaning.drop_hashtags=true
kgmsa train --set model.knowledge_options.as_printed=true \
    --set model.knowledge_options.gamma=0 --set model.train_edge_weights=true \
    --set learning_rate=1e-4 --set encoder.learning_rate=1e-4
# [end]
