# @package _global_
# The settings that AMD's qwen3_235b_a22b recipes share.
# `benchmark` applies only to data=mock, from scratch.
# AMD runs them on Megatron, so only the batch is AMD's. The run recomputes as little as fits.
# AMD's files do not say on how many GPUs their global batch is, so nothing is accumulated.
train:
  activation_checkpoint: auto
benchmark:
  train:
    steps: 50
    even_routing: true
  optimizer:
    lr: 1.0e-4
    warmup_steps: 2
    min_lr_factor: 0.1
