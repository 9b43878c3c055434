model: text
epochs: 4
batch_size: 16
