# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI355X/qwen3_0.6B-pretrain.yaml
defaults:
  - /recipe/torchtitan/qwen3_0.6b/common
  - _self_
train:
  local_batch_size: 4
