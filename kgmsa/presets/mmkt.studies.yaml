ablations:
  # The paper's table 5
  - name: MMKT-T
    settings: {model.fusion: concat}
    multimodal: true
    published: {mosei: {acc2_non0: 0.8120, f1_non0: 0.8113, mae: 0.595, corr: 0.695}}
  - name: MMKT-K
    settings: {model.knowledge: none}
    published: {mosei: {acc2_non0: 0.8551, f1_non0: 0.8564, mae: 0.566, corr: 0.771}}
  - name: MMKT-KT
    settings: {model.fusion: concat, model.knowledge: none}
    multimodal: true
    published: {mosei: {acc2_non0: 0.8095, f1_non0: 0.8106, mae: 0.618, corr: 0.702}}
  # The paper's table 6
  - name: T
    settings: {modalities: [text]}
    published: {mosei: {acc2_non0: 0.8453, f1_non0: 0.8462, mae: 0.556, corr: 0.751}}
  - name: T+A
    settings: {modalities: [text, audio]}
    published: {mosei: {acc2_non0: 0.8522, f1_non0: 0.8535, mae: 0.548, corr: 0.762}}
  - name: T+V
    settings: {modalities: [text, vision]}
    published: {mosei: {acc2_non0: 0.8577, f1_non0: 0.8582, mae: 0.535, corr: 0.766}}
  # Not in the paper: a control that keeps the knowledge branch but randomizes the lexicon.
  - name: shuffled lexicon
    settings: {shuffle_lexicon: true}

search_space:
  model.channels: [64, 128, 256]
  model.dropout: {low: 0.0, high: 0.4}
  model.scales: {low: 1, high: 3}
