# @package _global_
# The settings that AMD's llama3_70b recipes share. `benchmark` applies only to data=mock, from scratch.
train:
  gc_every: 100
benchmark:
  train:
    steps: 50
  optimizer:
    warmup_steps: 10
    decay: linear
    min_lr_factor: 0.0
