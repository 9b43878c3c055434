kgmsa tune --data stores/mvsa-single --model kd-msa --trials 6 --out studies/mvsa-single-kd-msa-tune
