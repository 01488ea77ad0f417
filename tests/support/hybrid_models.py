"""Tiny random models that mix Mamba's layers with attention."""

import json

from tests.support.tiny_models import write_model

_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16}
FIELDS = {
    "granitemoehybrid": _MAMBA_2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 96},
    "nemotron_h": _NEMOTRON | {"layers_block_type": ["mamba", "attention"], "head_dim": 16},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
}


def write_hybrid(folder, kind, **fields):
    file = write_model(folder, kind, **FIELDS.get(kind, {}) | fields) / "config.json"
    # Nemotron-H's published configs state their depth, and transformers leaves it out as it saves one.
    file.write_text(json.dumps({"num_hidden_layers": 2} | json.loads(file.read_text())))
    return folder
