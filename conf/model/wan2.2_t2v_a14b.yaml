# @package _global_
# Wan 2.2, text to video: two 14B experts, for high noise and for low.
defaults:
  - override /backend: diffusion
model:
  family: wan
  dim: 5120
  n_layers: 40
  n_heads: 40
  ffn_dim: 13824
  norm_eps: 1.0e-6
  video:
    encoders: Wan-AI/Wan2.2-T2V-A14B-Diffusers
    boundary: 0.875
flow:
  shift: 12
train:
  activation_checkpoint: full
optimizer:
  lr: 1.0e-4
  weight_decay: 0.01
