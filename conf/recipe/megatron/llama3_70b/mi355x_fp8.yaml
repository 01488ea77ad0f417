# @package _global_
# AMD-AGI/Primus@1898d76 examples/megatron/configs/MI355X/llama3.1_70B-FP8-pretrain.yaml
defaults:
  - /recipe/megatron/llama3_70b/common
  - /recipe/megatron/delayed_scaling
  - _self_
train:
  local_batch_size: 4
