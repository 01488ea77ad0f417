# @package _global_
# A Wan 2.1 small enough to train on a CPU in seconds. model.video.boundary=0.875 gives it two experts.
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
data:
  frames: 5
  height: 16
  width: 16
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
