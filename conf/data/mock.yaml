# Seeded, learnable tokens. Needs no file, network or token.
kind: mock
