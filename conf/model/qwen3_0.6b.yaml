# @package _global_
# Qwen3 0.6B.
model:
  family: qwen3
  dim: 1024
  n_layers: 28
  n_heads: 16
  n_kv_heads: 8
  ffn_dim: 3072
  vocab_size: 151936
  head_dim: 128
  tie_embeddings: true
  norm_eps: 1.0e-6
  rope_theta: 1000000
data:
  tokenizer: Qwen/Qwen3-0.6B
train:
  seq_len: 4096
optimizer:
  lr: 3.0e-4
