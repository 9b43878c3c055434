model:
  name: mmkt
  channels: 64
  summary_tokens: 8
  heads: 8
  scales: 1
  dropout: 0.13213392840154967
  knowledge: max-ppmi
  knowledge_options: {}
  gamma_learning_rate: 0.01
  train_edge_weights: false
  readout: mean
  readout_options: {}
  fusion: text-guidance
  fusion_options: {}
  loss: auto
encoder:
  name: sentence-transformers/all-MiniLM-L6-v2
  freeze: false
  learning_rate: 3.6918363845644986e-05
  layer_decay: 1.0
modalities:
- text
- vision
task: auto
epochs: 3
batch_size: 64
micro_batch_size: null
activation_checkpointing: false
learning_rate: 0.00010921849507601313
warmup: 0.1
weight_decay: 0.0072079688155859
max_grad_norm: 1.0
modality_dropout: 0.0
weight_averaging: 0.0
patience: 4
select_by: null
seed: 0
precision: auto
compile: auto
edges:
  explicit: false
  window: null
transforms: []
shuffle_lexicon: false
checkpoint_minutes: 5.0
tracker: null
allow_informative_absence: false
