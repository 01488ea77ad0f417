# @package _global_
# Llama 3.1 405B.
model:
  family: llama3
  dim: 16384
  n_layers: 126
  n_heads: 128
  n_kv_heads: 8
  ffn_dim: 53248
  vocab_size: 128256
  rope_theta: 500000
  rope_scaling: 8
data:
  tokenizer: meta-llama/Llama-3.1-405B
train:
  seq_len: 8192
  activation_checkpoint: full
optimizer:
  lr: 8.0e-5
