# @package _global_
# AMD-AGI/Primus@fd1eeab examples/megatron/configs/MI325X/mixtral_8x7B_v0.1-FP8-pretrain.yaml
defaults:
  - /recipe/transformers/mixtral_8x7b/common
  - _self_
train:
  local_batch_size: 2
  grad_accum: 2
