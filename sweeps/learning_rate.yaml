# Peak learning rates. Add your own model and data.
overrides:
  - train.steps=200
  - eval.every=50
  - optimizer.lr=1e-4,3e-4,1e-3,3e-3,1e-2
