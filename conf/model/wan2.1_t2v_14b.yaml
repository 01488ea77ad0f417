# @package _global_
# Wan 2.1, text to video, 14B.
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
    encoders: Wan-AI/Wan2.1-T2V-14B-Diffusers
flow:
  shift: 5
train:
  activation_checkpoint: full
optimizer:
  lr: 1.0e-4
  weight_decay: 0.01
