# @package _global_
# Llama 3.1 70B.
model:
  family: llama3
  dim: 8192
  n_layers: 80
  n_heads: 64
  n_kv_heads: 8
  ffn_dim: 28672
  vocab_size: 128256
  rope_theta: 500000
  rope_scaling: 8
data:
  tokenizer: meta-llama/Llama-3.1-70B
train:
  seq_len: 8192
  activation_checkpoint: full
optimizer:
  lr: 1.5e-4
