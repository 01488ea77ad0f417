# @package _global_
# Mixtral 8x7B: 8 experts, 2 for each token.
# Its published weights: model=mistralai/Mixtral-8x7B-v0.1.
defaults:
  - override /backend: transformers
  - override /parallelism: fsdp_ep
model:
  family: hugging_face
  dim: 4096
  n_layers: 32
  n_heads: 32
  n_kv_heads: 8
  ffn_dim: 14336
  vocab_size: 32000
  moe:
    n_experts: 8
    top_k: 2
    ffn_dim: 14336
  hf:
    # The fields of the published config.json that define the model. The sizes above override theirs.
    config: |
      {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "vocab_size": 32000,
        "tie_word_embeddings": false,
        "router_aux_loss_coef": 0.02,
        "rms_norm_eps": 1e-05,
        "max_position_embeddings": 32768,
        "rope_theta": 1000000.0,
        "bos_token_id": 1,
        "eos_token_id": 2
      }
data:
  tokenizer: mistralai/Mixtral-8x7B-v0.1
train:
  seq_len: 4096
  activation_checkpoint: selective
optimizer:
  lr: 1.2e-4
