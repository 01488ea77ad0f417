# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI300X/gpt_oss_20B-BF16-pretrain.yaml
defaults:
  - /recipe/transformers/gpt_oss_20b/common
  - _self_
train:
  local_batch_size: 4
  activation_checkpoint: selective
