# @package _global_
# Pretrain Llama 3.1 8B on C4, with 4M tokens a step at any number of nodes.
defaults:
  - override /model: llama3_8b
  - override /data: hub
run:
  dir: outputs/llama3_8b_c4/seed${seed}  # the same command resumes from its last checkpoint
train:
  tokens: 100B
  global_batch_size: 512
optimizer:
  decay: wsd
eval:
  every: 1000
checkpoint:
  keep_every: 5000
health:
  on_spike: skip
