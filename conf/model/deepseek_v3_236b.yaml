# @package _global_
# DeepSeek V3 236B, as TorchTitan shapes it: 160 experts, 6 for each token.
defaults:
  - override /parallelism: fsdp_ep
model:
  family: deepseek_v3
  dim: 5120
  n_layers: 60
  n_heads: 128
  ffn_dim: 12288
  vocab_size: 102400
  norm_eps: 1.0e-6
  rope_scaling: 40
  rope_original_len: 4096
  moe:
    n_experts: 160
    top_k: 6
    n_shared: 2
    ffn_dim: 1536
    n_dense_layers: 1
    scale: 16
    n_groups: 8
    top_groups: 3
    group_score: best
  mla:
    q_rank: 1536
    yarn_mscale: 0.707
data:
  tokenizer: deepseek-ai/DeepSeek-V2
train:
  seq_len: 4096
  activation_checkpoint: full
optimizer:
  lr: 2.2e-4
