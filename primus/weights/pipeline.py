"""Wan as a diffusers pipeline: its configs, and the checks of a pipeline that a run starts from."""

import json
import re
from pathlib import Path
from typing import Any

from primus.config.convert import format_value
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.data.video.shapes import PATCH
from primus.errors import Refusal
from primus.io.hub import hub_file
from primus.weights.shards import DIFFUSERS, TRANSFORMERS, tensor_files

_ENCODERS, _INDEX = "model.video.encoders", "model_index.json"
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


def commit_of(key: str, source: str, offline: bool, revision: str | None) -> str | None:
    """Returns the commit of a pipeline on the Hub, unless only the network could tell."""
    file = None if Path(source).is_absolute() else hub_file(key, source, _INDEX, offline, revision)
    return file.parent.name if file else revision  # the cache keeps each commit in a folder of that name


def pipeline_settings(key: str, source: str, offline: bool) -> dict[str, Any] | None:
    """Its shape as Primus's keys; None if only the network could tell."""
    index, shape = (_read(key, source, name, offline, None) for name in (_INDEX, "transformer/config.json"))
    if index is None or shape is None:
        return None
    try:
        return {
            "model.dim": shape["num_attention_heads"] * shape["attention_head_dim"],
            "model.n_heads": shape["num_attention_heads"],
            "model.n_layers": shape["num_layers"],
            "model.ffn_dim": shape["ffn_dim"],
            "model.norm_eps": shape["eps"],
            "model.video.latent_channels": shape["out_channels"],
            "model.video.text_dim": shape["text_dim"],
            "model.video.freq_dim": shape["freq_dim"],
            "model.video.boundary": index.get("boundary_ratio") or 0.0,
            "model.video.takes_images": bool(index.get("expand_timesteps")),
        }
    except (KeyError, TypeError):
        raise Refusal(f"{key}={source} is a {index.get('_class_name')}, and not a Wan pipeline.") from None


def check_pipeline(config: RunConfig, key: str, source: str, offline: bool) -> None:
    revision = config.checkpoint.revision
    index, shape = (_read(key, source, name, offline, revision) for name in (_INDEX, "transformer/config.json"))
    if index is None or shape is None:
        return
    ours = transformer_config(config.model) | {"image_dim": None} | pipeline_options(config.model)
    theirs = shape | {
        "boundary_ratio": index.get("boundary_ratio"),
        "expand_timesteps": bool(index.get("expand_timesteps")),
    }
    if changed := [name for name in ours if ours[name] != theirs.get(name)]:
        listed = "; ".join(
            f"{name} is {format_value(ours[name])} here and {format_value(theirs.get(name))} there" for name in changed
        )
        raise Refusal(f"{key}={source} is not {config.model.name}: {listed}. Choose the matching model=.")
    for name in config.model.video.transformers if Path(source).is_absolute() else ():
        if not tensor_files(Path(source, name), DIFFUSERS):
            raise Refusal(f"{key}={source} has no .safetensors files in {name}/. Save it with save_pretrained.")


def check_encoders(config: RunConfig, offline: bool) -> None:
    video = config.model.video
    if video.encoders is None:
        return
    names = (_INDEX, "vae/config.json", "text_encoder/config.json")
    _, vae, text = (_read(_ENCODERS, video.encoders, name, offline, video.revision) for name in names)
    if vae is None or text is None:
        return
    theirs = {
        "latent_channels": vae.get("z_dim"),
        "vae_stride": vae.get("scale_factor_spatial") or 8,
        "text_dim": text.get("d_model"),
    }
    for name, value in theirs.items():
        if value != getattr(video, name):
            raise Refusal(
                f"{_ENCODERS}={video.encoders} has a {name} of {value}, and {config.model.name} "
                f"{getattr(video, name)}. Choose the matching model=, or set model.video.{name}."
            )
    for part in ENCODER_PARTS if Path(video.encoders).is_absolute() else ():
        if not Path(video.encoders, part).is_dir():
            raise Refusal(f"{_ENCODERS}={video.encoders} has no {part}/. Give a whole diffusers pipeline.")
        tensor_files(Path(video.encoders, part), DIFFUSERS if part == "vae" else TRANSFORMERS)


def _read(key: str, source: str, name: str, offline: bool, revision: str | None) -> dict[str, Any] | None:
    if (file := hub_file(key, source, name, offline, revision)) is None:
        return None
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise Refusal(
            f"{key}={source} has no {name}. Give a diffusers pipeline, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        ) from None
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"Cannot read {file} as a pipeline's config: {error}.") from None
