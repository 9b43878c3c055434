model: mmkt
epochs: 3
encoder: {freeze: true}
