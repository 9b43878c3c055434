kgmsa tune --data stores/mmsd2 --model mmkt --trials 7 --out studies/mmsd2-mmkt-tune
