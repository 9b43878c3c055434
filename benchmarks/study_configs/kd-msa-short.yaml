model: kd-msa
epochs: 4
batch_size: 16
