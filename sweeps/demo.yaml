# Three learning rates on a tiny Llama: about a minute on a CPU.
overrides:
  - hw=cpu
  - train.steps=30
  - optimizer.lr=3e-4,3e-3,3e-2
