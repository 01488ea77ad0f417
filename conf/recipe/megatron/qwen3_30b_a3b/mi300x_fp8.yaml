# @package _global_
# AMD-AGI/Primus@fd1eeab examples/megatron/configs/MI300X/qwen3_30B_A3B-FP8-pretrain.yaml
defaults:
  - /recipe/megatron/qwen3_30b_a3b/common
  - /recipe/megatron/delayed_scaling
  - _self_
train:
  local_batch_size: 2
  grad_accum: 16
