# @package _global_
# Llama 3.1 8B.
model:
  family: llama3
  dim: 4096
  n_layers: 32
  n_heads: 32
  n_kv_heads: 8
  ffn_dim: 14336
  vocab_size: 128256
  rope_theta: 500000
  rope_scaling: 8
data:
  tokenizer: meta-llama/Llama-3.1-8B
train:
  seq_len: 8192
  activation_checkpoint: selective
optimizer:
  lr: 3.0e-4
