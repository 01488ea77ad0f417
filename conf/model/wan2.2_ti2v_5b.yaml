# @package _global_
# Wan 2.2, text or image to video, 5B.
defaults:
  - override /backend: diffusion
model:
  family: wan
  dim: 3072
  n_layers: 30
  n_heads: 24
  ffn_dim: 14336
  norm_eps: 1.0e-6
  video:
    encoders: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    latent_channels: 48
    vae_stride: 16
    takes_images: true
flow:
  shift: 5
train:
  activation_checkpoint: full
optimizer:
  lr: 1.0e-4
  weight_decay: 0.01
