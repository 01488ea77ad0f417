# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI300X/gpt_oss_120B-FP8-pretrain.yaml
defaults:
  - /recipe/transformers/gpt_oss_120b/common
  - _self_
train:
  local_batch_size: 1
  activation_checkpoint: full
benchmark:
  precision:
    experts: false
