# @package _global_
# The settings that AMD's llama3_8b recipes share. `benchmark` applies only to data=mock, from scratch.
train:
  activation_checkpoint: none
  gc_every: 100
benchmark:
  train:
    steps: 50
  optimizer:
    lr: 8.0e-4
    warmup_steps: 10
    decay: linear
    min_lr_factor: 0.0
