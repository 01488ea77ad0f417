# @package _global_
# A mixture of experts on two CPU processes, in under a minute.
defaults:
  - override /model: deepseek_v3_tiny
  - override /hw: cpu
gpus_per_node: 2
train:
  steps: 20
