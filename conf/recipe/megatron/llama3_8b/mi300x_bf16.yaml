# @package _global_
# AMD-AGI/Primus@5be4e12 examples/megatron/configs/MI300X/llama3.1_8B-BF16-pretrain.yaml
defaults:
  - /recipe/megatron/llama3_8b/common
  - _self_
train:
  local_batch_size: 2
  grad_accum: 8
