"""Tiny random models, written by transformers itself."""

import torch
import transformers

from tests.support.tokenizers import write_tokenizer

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 96, "vocab_size": 272, "max_position_embeddings": 256, "pad_token_id": None}
SIZES |= {"bos_token_id": 256, "eos_token_id": 257}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
FIELDS = {
    "qwen2": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "mixtral": EXPERTS,
    "gemma3_text": WINDOWS | {"head_dim": 32, "final_logit_softcapping": 3.0},
    "phi3": {},
    "olmo2": {},
    "gpt_oss": WINDOWS | EXPERTS | {"head_dim": 16},
    "llama": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "gemma": {"head_dim": 16},
    "gemma2": WINDOWS | {"head_dim": 16, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 4.0, "attention_bias": True, "mlp_bias": True},
    "smollm3": {},
    "cohere": {"logit_scale": 0.5},
    "phi": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "pad_token_id": 1},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 32},
    "phimoe": EXPERTS,
    "gpt2": {"n_inner": 128},
    "mamba": {"state_size": 4, "intermediate_size": 128},
}


@torch.no_grad()
def write_model(folder, kind, max_shard_size="1GB", **fields):
    """Writes a tiny model whose weights are large enough for every branch to matter, and whose biases are not zero."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(SIZES | FIELDS.get(kind, {}) | fields))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.1)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(folder)
    return folder


def load(source, attention="eager", **options):
    """Loads a model without dropout, and by default with eager attention, which has every model's own formula."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation=attention, **options)
    return model.float().eval()


def loss_and_gradient_norm(source, batch, **options):
    """Returns the loss and the gradient norm from the model's own forward pass."""
    model, tokens, labels = load(source, **options), torch.from_numpy(batch.inputs), torch.from_numpy(batch.labels)
    routers = {"output_router_logits": True} if hasattr(model.config, "router_aux_loss_coef") else {}
    outputs = model(input_ids=tokens, use_cache=False, **routers)
    loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())
    if routers:
        loss = loss + model.config.router_aux_loss_coef * outputs.aux_loss
    loss.backward()
    norms = [weight.grad.double().norm() for weight in model.parameters() if weight.grad is not None]
    return loss.item(), torch.stack(norms).norm().item()
