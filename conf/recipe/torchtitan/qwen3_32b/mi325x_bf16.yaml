# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI325X/qwen3_32B-pretrain.yaml
defaults:
  - /recipe/torchtitan/qwen3_32b/common
  - _self_
train:
  local_batch_size: 4
