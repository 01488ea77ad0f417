# @package _global_
# The settings that AMD's gpt_oss_120b recipes share.
# `benchmark` applies only to data=mock, from scratch.
# AMD runs them on TorchTitan's GPT-OSS.
benchmark:
  train:
    steps: 50
  optimizer:
    warmup_steps: 20
