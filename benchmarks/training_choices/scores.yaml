ablations:
  - name: squared error
    settings: {model.loss: mse}
