# @package _global_
# Qwen3 235B-A22B: 128 experts, 8 for each token.
defaults:
  - override /parallelism: fsdp_ep
model:
  family: qwen3
  dim: 4096
  n_layers: 94
  n_heads: 64
  n_kv_heads: 4
  ffn_dim: 12288
  vocab_size: 151936
  head_dim: 128
  norm_eps: 1.0e-6
  rope_theta: 1000000
  moe:
    n_experts: 128
    top_k: 8
    ffn_dim: 1536
    normalize: true
data:
  tokenizer: Qwen/Qwen3-235B-A22B
train:
  seq_len: 4096
  activation_checkpoint: selective
optimizer:
  lr: 1.0e-4
