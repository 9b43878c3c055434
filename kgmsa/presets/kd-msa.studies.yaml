ablations:
  # The paper's table 6, whose ablations are cumulative
  - name: w/o TFKE
    settings: {model.encoder_block: mlp}
    multimodal: true
    published:
      sims: {mae: 0.4106, acc2: 0.7724, f1: 0.7696}
      mosi: {mae: 0.7204, acc2_non0: 0.8338, f1_non0: 0.8340}
  - name: w/o KAND
    settings: {model.encoder_block: mlp, model.decoder_block: mlp}
    published:
      sims: {mae: 0.4113, acc2: 0.7702, f1: 0.7647}
      mosi: {mae: 0.7399, acc2_non0: 0.8262, f1_non0: 0.8261}
  - name: w/o DWA
    settings: {model.encoder_block: mlp, model.decoder_block: mlp, model.weights: equal}
    multimodal: true
    published:
      sims: {mae: 0.4174, acc2: 0.7549, f1: 0.7504}
      mosi: {mae: 0.7771, acc2_non0: 0.8262, f1_non0: 0.8258}

search_space:
  model.dropout: {low: 0.0, high: 0.4}
  model.k: {low: 0.1, high: 10.0, log: true}
  model.nce_weight: {low: 0.001, high: 0.3, log: true}
  model.unimodal_weight: {low: 0.0, high: 1.0}
