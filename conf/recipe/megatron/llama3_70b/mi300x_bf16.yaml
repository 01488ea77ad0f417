# @package _global_
# AMD-AGI/Primus examples/megatron/configs/MI300X/llama3.1_70B-BF16-pretrain.yaml
defaults:
  - /recipe/megatron/llama3_70b/common
  - _self_
train:
  local_batch_size: 3
