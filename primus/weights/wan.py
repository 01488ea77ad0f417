"""A Wan model in diffusers' terms, and its weights' names in Wan's own code."""

import re
from typing import Any

from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.data.video.shapes import PATCH

ENCODER_PARTS = ("tokenizer", "text_encoder", "vae")
_ORIGINAL = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"ffn\.net\.0\.proj": "ffn.0",
    r"ffn\.net\.2": "ffn.2",
    r"norm2": "norm3",
}


def transformer_config(model: Model) -> dict[str, Any]:
    return {
        "patch_size": [1, PATCH, PATCH],
        "num_attention_heads": model.n_heads,
        "attention_head_dim": model.head_size,
        "in_channels": model.video.latent_channels,
        "out_channels": model.video.latent_channels,
        "text_dim": model.video.text_dim,
        "freq_dim": model.video.freq_dim,
        "ffn_dim": model.ffn_dim,
        "num_layers": model.n_layers,
        "eps": model.norm_eps,
    }


def pipeline_options(model: Model) -> dict[str, Any]:
    return {"boundary_ratio": model.video.boundary or None, "expand_timesteps": model.video.takes_images}


def scheduler_config(config: RunConfig) -> dict[str, Any]:
    """Of UniPC, as Wan's pipelines ship it."""
    return {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": config.flow.shift}


def original_name(name: str) -> str:
    for pattern, replacement in _ORIGINAL.items():
        name = re.sub(pattern, replacement, name)
    return name
