# @package _global_
# AMD-AGI/Primus@fd1eeab examples/megatron/configs/MI300X/mixtral_8x22B_v0.1-BF16-pretrain.yaml
defaults:
  - /recipe/transformers/mixtral_8x22b/common
  - _self_
train:
  local_batch_size: 2
  grad_accum: 2
