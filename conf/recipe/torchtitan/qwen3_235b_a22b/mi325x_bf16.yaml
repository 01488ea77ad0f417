# @package _global_
# AMD-AGI/Primus@fd1eeab examples/megatron/configs/MI325X/qwen3_235B_A22B-BF16-pretrain.yaml
defaults:
  - /recipe/torchtitan/qwen3_235b_a22b/common
  - _self_
train:
  local_batch_size: 1
benchmark:
  train:
    seq_len: 2048
