# @package _global_
# AMD-AGI/Primus@fd1eeab examples/megatron/configs/MI355X/qwen3_30B_A3B-FP8-pretrain.yaml
defaults:
  - /recipe/megatron/qwen3_30b_a3b/common
  - /recipe/megatron/delayed_scaling
  - _self_
train:
  local_batch_size: 6
  activation_checkpoint: full
backend:
  overrides:
    recompute_num_layers: 5
