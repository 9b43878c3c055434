batch_size: 16
encoder:
  learning_rate: 2.0e-5
model:
  name: mmkt
  dropout: 0.2
