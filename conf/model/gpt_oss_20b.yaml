# @package _global_
# GPT-OSS 20B: 32 experts, 4 for each token. Its attention has sinks, and a window in every other layer.
# Its published weights: model=openai/gpt-oss-20b.
defaults:
  - override /backend: transformers
  - override /parallelism: fsdp_ep
model:
  family: hugging_face
  dim: 2880
  n_layers: 24
  n_heads: 64
  n_kv_heads: 8
  head_dim: 64
  ffn_dim: 2880
  vocab_size: 201088
  moe:
    n_experts: 32
    top_k: 4
    ffn_dim: 2880
  hf:
    # The fields of the published config.json that define the model. The sizes above override theirs.
    config: |
      {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "vocab_size": 201088,
        "tie_word_embeddings": false,
        "attention_bias": true,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "router_aux_loss_coef": 0.9,
        "rms_norm_eps": 1e-05,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {
          "rope_type": "yarn",
          "factor": 32.0,
          "original_max_position_embeddings": 4096,
          "beta_fast": 32.0,
          "beta_slow": 1.0,
          "truncate": false
        },
        "eos_token_id": 200002,
        "pad_token_id": 199999
      }
data:
  tokenizer: openai/gpt-oss-20b
train:
  seq_len: 4096
  activation_checkpoint: selective
optimizer:
  lr: 2.2e-4
