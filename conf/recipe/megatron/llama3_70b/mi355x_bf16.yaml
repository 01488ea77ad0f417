# @package _global_
# AMD-AGI/Primus examples/megatron/configs/MI355X/llama3.1_70B-BF16-pretrain.yaml
defaults:
  - /recipe/megatron/llama3_70b/common
  - _self_
train:
  local_batch_size: 1
  grad_accum: 16
backend:
  overrides:
    recompute_num_layers: 30
