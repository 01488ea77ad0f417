# @package _global_
# DeepSeek V3 16B, as TorchTitan shapes it: 64 experts, 6 for each token.
defaults:
  - override /parallelism: fsdp_ep
model:
  family: deepseek_v3
  dim: 2048
  n_layers: 27
  n_heads: 16
  ffn_dim: 10944
  vocab_size: 102400
  norm_eps: 1.0e-6
  rope_scaling: 40
  rope_original_len: 4096
  moe:
    n_experts: 64
    top_k: 6
    n_shared: 2
    ffn_dim: 1408
    n_dense_layers: 1
  mla:
    yarn_mscale: 0.707
data:
  tokenizer: deepseek-ai/deepseek-moe-16b-base
train:
  seq_len: 4096
  activation_checkpoint: selective
optimizer:
  lr: 2.2e-4
