# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI355X/gpt_oss_120B-BF16-pretrain.yaml
defaults:
  - /recipe/transformers/gpt_oss_120b/common
  - _self_
train:
  local_batch_size: 2
  activation_checkpoint: full
