# @package _global_
defaults:
  - /recipe/diffusion/wan2.2_ti2v_5b/common
