kgmsa tune --data stores/mvsa-single --model mmkt --trials 6 --out studies/mvsa-single-mmkt-tune
