model: text
epochs: 2
