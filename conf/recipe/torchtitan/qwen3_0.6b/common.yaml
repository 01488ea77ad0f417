# @package _global_
# The settings that AMD's qwen3_0.6b recipes share. `benchmark` applies only to data=mock, from scratch.
benchmark:
  train:
    steps: 50
  optimizer:
    warmup_steps: 2
    decay: linear
    min_lr_factor: 0.0
