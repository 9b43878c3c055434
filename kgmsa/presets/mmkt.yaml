# docs/models/mmkt.md lists where these depart from the paper's table 2, and why.
default:
  settings: {batch_size: 32, epochs: 5}
twitter2019:
  settings: {batch_size: 64, epochs: 3, model: {loss: cross-entropy}}
  published: {accuracy: 0.8813, recall: 0.8579, f1: 0.8505}
mmsd2:
  settings: {batch_size: 64, epochs: 3}
mosei:
  settings: {batch_size: 64, epochs: 3}
  published: {acc2_non0: 0.8643, f1_non0: 0.8656, mae: 0.529, corr: 0.772}
mustardpp:
  settings: {epochs: 8, probe_distillation: auto}
table:
  settings: {probe_distillation: auto}
mosi:
  settings: {epochs: 8}
  clip_settings: {modality_dropout: 0.5}
sims:
  settings: {epochs: 8}
simsv2:
  settings: {epochs: 8}
