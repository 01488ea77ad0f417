# @package _global_
# AMD-AGI/Primus@fd1eeab examples/megatron/configs/MI325X/qwen3_30B_A3B-FP8-pretrain.yaml
defaults:
  - /recipe/torchtitan/qwen3_30b_a3b/common
  - _self_
train:
  local_batch_size: 8
  grad_accum: 8
benchmark:
  train:
    steps: 10
