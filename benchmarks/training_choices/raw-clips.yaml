ablations:
  - name: text alone
    settings: {modalities: text}
  - name: modality dropout
    settings: {modality_dropout: 0.5}
  - name: modality dropout 0.75
    settings: {modality_dropout: 0.75}
  - name: lower learning rate
    settings: {learning_rate: 2.0e-4}
  - name: probe distillation
    settings: {probe_distillation: 0.3}
