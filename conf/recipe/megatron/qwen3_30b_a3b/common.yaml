# @package _global_
# The settings that AMD's qwen3_30b_a3b recipes share.
# `benchmark` applies only to data=mock, from scratch.
train:
  activation_checkpoint: none
benchmark:
  train:
    steps: 50
    even_routing: true
  optimizer:
    lr: 1.0e-5
    warmup_steps: 2
    min_lr_factor: 0.0
