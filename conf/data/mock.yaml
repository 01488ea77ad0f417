# Synthetic data that a model can learn. It needs no file, network or access token.
kind: mock
