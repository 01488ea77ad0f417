# @package _global_
# DeepSeek V3 671B: 256 experts, 8 for each token.
defaults:
  - override /parallelism: fsdp_ep
model:
  family: deepseek_v3
  dim: 7168
  n_layers: 61
  n_heads: 128
  ffn_dim: 18432
  vocab_size: 129280
  norm_eps: 1.0e-6
  rope_scaling: 40
  rope_original_len: 4096
  moe:
    n_experts: 256
    top_k: 8
    n_shared: 1
    ffn_dim: 2048
    n_dense_layers: 3
    score: sigmoid
    normalize: true
    scale: 2.5
    n_groups: 8
    top_groups: 4
  mla:
    q_rank: 1536
data:
  tokenizer: deepseek-ai/DeepSeek-V3-Base
train:
  seq_len: 4096
  activation_checkpoint: full
optimizer:
  lr: 2.2e-4
