# @package _global_
# Qwen3 8B.
model:
  family: qwen3
  dim: 4096
  n_layers: 36
  n_heads: 32
  n_kv_heads: 8
  ffn_dim: 12288
  vocab_size: 151936
  head_dim: 128
  norm_eps: 1.0e-6
  rope_theta: 1000000
data:
  tokenizer: Qwen/Qwen3-8B
train:
  seq_len: 4096
  activation_checkpoint: selective
optimizer:
  lr: 3.0e-4
