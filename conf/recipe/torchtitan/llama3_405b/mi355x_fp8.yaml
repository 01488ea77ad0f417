# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI355X/llama3.1_405B-FP8-pretrain.yaml
defaults:
  - /recipe/torchtitan/llama3_405b/common
  - _self_
train:
  local_batch_size: 3
  grad_accum: 8
  activation_checkpoint: selective
benchmark:
  train:
    steps: 50
