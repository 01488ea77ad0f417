# @package _global_
# The settings that AMD's llama3_405b recipes share. `benchmark` applies only to data=mock, from scratch.
benchmark:
  train:
    steps: 10000
  optimizer:
    warmup_steps: 200
    decay: linear
    min_lr_factor: 0.0
