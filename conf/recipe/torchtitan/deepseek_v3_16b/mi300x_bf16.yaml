# @package _global_
# AMD-AGI/Primus@fd1eeab examples/torchtitan/configs/MI300X/deepseek_v3_16b-BF16-pretrain.yaml
# AMD runs this batch with ordinary attention in place of latent attention.
defaults:
  - /recipe/torchtitan/deepseek_v3_16b/common
  - _self_
train:
  local_batch_size: 6
