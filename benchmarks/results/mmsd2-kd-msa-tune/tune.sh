kgmsa tune --data stores/mmsd2 --model kd-msa --trials 7 --out studies/mmsd2-kd-msa-tune
