# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI355X/llama3.1_405B-BF16-pretrain.yaml
defaults:
  - /recipe/torchtitan/llama3_405b/common
  - _self_
train:
  local_batch_size: 2
benchmark:
  train:
    steps: 50
