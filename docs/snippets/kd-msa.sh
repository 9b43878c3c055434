kgmsa preprocess --dataset demo
# [schemes]
kgmsa train --model kd-msa --set model.weights=consensus
kgmsa train --model kd-msa --set model.weights=gate --set model.k=2
# [ablations]
# w/o TFKE
kgmsa train --model kd-msa --set model.encoder_block=mlp
# w/o KAND
kgmsa train --model kd-msa --set model.encoder_block=mlp --set model.decoder_block=mlp
# w/o DWA
kgmsa train --model kd-msa --set model.encoder_block=mlp --set model.decoder_block=mlp \
    --set model.weights=equal
# Table 7: equal weights alone
kgmsa train --model kd-msa --set model.weights=equal
# [end]
