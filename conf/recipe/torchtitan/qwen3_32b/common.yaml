# @package _global_
# The settings that AMD's qwen3_32b recipes share. `benchmark` applies only to data=mock, from scratch.
benchmark:
  train:
    steps: 50
  optimizer:
    lr: 3.0e-4
    warmup_steps: 2
    decay: linear
    min_lr_factor: 0.0
