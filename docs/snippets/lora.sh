kgmsa preprocess --dataset demo
# [lora]
kgmsa train --set encoder.lora_rank=8
