model: kd-msa
epochs: 3
encoder: {freeze: true}
