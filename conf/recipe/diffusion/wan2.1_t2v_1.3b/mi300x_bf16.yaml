# @package _global_
defaults:
  - /recipe/diffusion/wan2.1_t2v_1.3b/common
