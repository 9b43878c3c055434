# docs/models/kd-msa.md lists where these depart from the paper's table 3, and why.
default:
  settings: {batch_size: 32, epochs: 5}
twitter2019:
  settings: {batch_size: 64, epochs: 3}
mmsd2:
  settings: {batch_size: 64, epochs: 3}
mvsa_single:
  settings: {model: {k: 5.0}}
mustardpp:
  settings: {epochs: 8, probe_distillation: auto}
table:
  settings: {probe_distillation: auto}
mosi:
  settings: {epochs: 8, model: {k: 2.0, nce_weight: 0.01}}
  clip_settings: {modality_dropout: 0.5}
  published: {mae: 0.7123, corr: 0.7975, acc2_non0: 0.8491, f1_non0: 0.8487}
mosei:
  settings: {batch_size: 64, epochs: 3, model: {k: 5.0, nce_weight: 0.1}}
  published: {mae: 0.5299, corr: 0.7792, acc2_non0: 0.8591, f1_non0: 0.8589}
sims:
  settings: {epochs: 8, learning_rate: 1.0e-4, model: {k: 0.1, nce_weight: 0.01}}
  published: {mae: 0.4108, corr: 0.595, acc2: 0.7877, f1: 0.7846}
simsv2:
  settings: {epochs: 8, model: {k: 0.3, nce_weight: 0.01}}
  published: {mae: 0.2931, corr: 0.7365, acc2: 0.8054, f1: 0.8102}
