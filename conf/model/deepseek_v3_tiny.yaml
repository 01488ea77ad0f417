# @package _global_
# A DeepSeek V3 small enough to train on a CPU in seconds.
defaults:
  - override /parallelism: fsdp_ep
model:
  family: deepseek_v3
  dim: 128
  n_layers: 4
  n_heads: 4
  ffn_dim: 384
  vocab_size: 512
  norm_eps: 1.0e-6
  rope_scaling: 40
  rope_original_len: 4096
  moe:
    n_experts: 8
    top_k: 2
    n_shared: 1
    ffn_dim: 64
    n_dense_layers: 1
    score: sigmoid
    normalize: true
  mla:
    kv_rank: 64
    nope_head_dim: 16
    rope_head_dim: 16
    v_head_dim: 32
train:
  steps: 50
  seq_len: 128
  local_batch_size: 8
optimizer:
  lr: 3.0e-3
