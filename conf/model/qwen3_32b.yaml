# @package _global_
# Qwen3 32B.
model:
  family: qwen3
  dim: 5120
  n_layers: 64
  n_heads: 64
  n_kv_heads: 8
  ffn_dim: 25600
  vocab_size: 151936
  head_dim: 128
  norm_eps: 1.0e-6
  rope_theta: 1000000
data:
  tokenizer: Qwen/Qwen3-32B
train:
  seq_len: 4096
  activation_checkpoint: full
optimizer:
  lr: 2.0e-4
