# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI355X/deepseek_v3_16b-FP8-pretrain.yaml
defaults:
  - /recipe/torchtitan/deepseek_v3_16b/common
  - _self_
train:
  local_batch_size: 11
precision:
  all_gather: false
