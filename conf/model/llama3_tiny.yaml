# @package _global_
# A Llama 3 small enough to train on a CPU in seconds.
model:
  family: llama3
  dim: 128
  n_layers: 4
  n_heads: 8
  n_kv_heads: 4
  ffn_dim: 384
  vocab_size: 512
  rope_theta: 500000
  rope_scaling: 8
train:
  steps: 50
  seq_len: 128
  local_batch_size: 8
optimizer:
  lr: 3.0e-3
