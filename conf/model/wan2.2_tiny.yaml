# @package _global_
# A Wan 2.2 TI2V small enough to train on a CPU in seconds.
defaults:
  - override /backend: diffusion
model:
  family: wan
  dim: 64
  n_layers: 2
  n_heads: 4
  ffn_dim: 128
  norm_eps: 1.0e-6
  video:
    latent_channels: 8
    text_dim: 32
    freq_dim: 32
    vae_stride: 16
    takes_images: true
data:
  frames: 5
  height: 32
  width: 32
  fps: 8
flow:
  shift: 3
generate:
  steps: 20
  guidance: 1
train:
  steps: 50
  local_batch_size: 16
optimizer:
  lr: 4.0e-3
  weight_decay: 0.0
