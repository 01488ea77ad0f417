# @package _global_
# The settings that AMD's Megatron llama3_70b recipes share. `benchmark` applies only to data=mock, from scratch.
train:
  activation_checkpoint: full
benchmark:
  train:
    steps: 50
  optimizer:
    lr: 1.0e-5
    warmup_steps: 2
    min_lr_factor: 0.0
