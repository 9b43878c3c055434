model: mmkt
epochs: 4
batch_size: 16
