# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI355X/llama3.1_70B-FP8-pretrain.yaml
defaults:
  - /recipe/torchtitan/llama3_70b/common
  - _self_
train:
  local_batch_size: 6
  grad_accum: 2
