# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI300X/llama3.1_405B-BF16-pretrain.yaml
defaults:
  - /recipe/torchtitan/llama3_405b/common
  - _self_
train:
  local_batch_size: 2
  seq_len: 2048
