# @package _global_
# SmolLM2 135M: a Llama with tied embeddings and no rope scaling.
# Its published weights: checkpoint.init_from=HuggingFaceTB/SmolLM2-135M.
model:
  family: llama3
  dim: 576
  n_layers: 30
  n_heads: 9
  n_kv_heads: 3
  ffn_dim: 1536
  vocab_size: 49152
  tie_embeddings: true
  rope_theta: 100000
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
train:
  seq_len: 2048
optimizer:
  lr: 1.0e-3
