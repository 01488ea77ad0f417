"""Compares hybrid models under Primus's recurrent layers with plain transformers. AMD's image runs it as a program."""

import copy
import json

import numpy as np
import torch
import transformers

from primus.backends.transformers.blocks import blocks_of
from primus.backends.transformers.documents import Documents, kept_apart
from primus.backends.transformers.mamba import scan_in_one_chunk
from primus.backends.transformers.recurrent import replace_recurrences
from primus.data.batches import Batch
from primus.kernels.comparison import relative_error

_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_KINDS = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _KINDS | {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
_KIMI = {"linear_head_dim": 8, "linear_num_heads": 2, "num_experts": 4, "num_experts_per_token": 2}
_KIMI |= {"moe_intermediate_size": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FIELDS = {
    "qwen3_5_text": _DELTA,
    "olmo_hybrid": _DELTA,
    "kimi_linear": _KINDS | _KIMI,
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 16},
    "nemotron_h": _NEMOTRON | {"layers_block_type": ["mamba", "attention"], "head_dim": 16},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "ssm_in_multiplier": 0.5, "ssm_multipliers": [1.0, 2.0, 0.5, 1.5, 1.0]},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "zamba2": {"n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 16, "layers_block_type": ["mamba", "hybrid"]},
}
LENGTHS = (5, 1, 70, 2, 18)


def library_config(kind):
    return transformers.AutoConfig.for_model(kind, **_SIZES | FIELDS[kind])


@torch.no_grad()
def twins(kind):
    """Returns a model with Primus's recurrent layers, and the library's own with the same weights."""
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(library_config(kind), attn_implementation="eager")
    for weight in plain.parameters():
        weight.add_(torch.randn_like(weight), alpha=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
    ours = copy.deepcopy(plain)
    replace_recurrences(ours, blocks_of(ours), "plain", unmodified=False)
    scan_in_one_chunk(plain, 128)
    return ours, plain


def packed(model, tokens, lengths):
    positions = np.concatenate([np.arange(each) for each in lengths])[None]
    documents = Documents.of(Batch(tokens.numpy(), tokens.numpy(), positions=positions), tokens.device)
    with kept_apart(model, [], documents) as options:
        return model(input_ids=tokens, use_cache=False, **options).logits


def one_by_one(model, tokens, lengths):
    return torch.cat([model(input_ids=each, use_cache=False).logits for each in tokens.split(lengths, 1)], 1)


def gradient(model, logits):
    model.zero_grad()
    logits.sin().sum().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def errors(kind):
    """Returns the relative errors of packed logits, of their gradient, and of the logits of a cached answer."""
    (ours, plain), tokens = twins(kind), torch.randint(3, 64, (1, sum(LENGTHS)))
    found, expected = packed(ours, tokens, LENGTHS), one_by_one(plain, tokens, LENGTHS)
    errors = [relative_error(found, expected), relative_error(gradient(ours, found), gradient(plain, expected))]
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    answers = [torch.stack(each.eval().generate(tokens[:, :40], **options).logits) for each in (ours, plain)]
    return [*errors, relative_error(*answers)]


if __name__ == "__main__":
    print(json.dumps({kind: errors(kind) for kind in FIELDS if kind in transformers.CONFIG_MAPPING}))
