# @package _global_
# Wan 2.1, text to video, 1.3B.
defaults:
  - override /backend: diffusion
model:
  family: wan
  dim: 1536
  n_layers: 30
  n_heads: 12
  ffn_dim: 8960
  norm_eps: 1.0e-6
  video:
    encoders: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
flow:
  shift: 5
train:
  activation_checkpoint: full
optimizer:
  lr: 1.0e-4
  weight_decay: 0.01
