# @package _global_
# AMD-AGI/Primus@252d5e6 examples/megatron/configs/MI355X/llama3.1_8B-FP8-pretrain.yaml
defaults:
  - /recipe/megatron/llama3_8b/common
  - /recipe/megatron/delayed_scaling
  - _self_
train:
  local_batch_size: 4
  grad_accum: 8
