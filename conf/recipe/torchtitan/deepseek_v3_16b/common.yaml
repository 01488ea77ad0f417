# @package _global_
# The settings that AMD's deepseek_v3_16b recipes share. `benchmark` applies only to data=mock, from scratch.
train:
  activation_checkpoint: none
benchmark:
  train:
    steps: 15
    even_routing: true
  optimizer:
    warmup_steps: 200
    decay_ratio: 0.8
