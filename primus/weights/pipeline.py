"""Holds a diffusers pipeline's folder against the Wan model that a run has."""

import json
from pathlib import Path
from typing import Any

from primus.config.convert import spell
from primus.config.schema import RunConfig
from primus.data.hub_access import hub_file
from primus.errors import Refusal
from primus.weights.shards import DIFFUSERS, TRANSFORMERS, tensor_files
from primus.weights.wan import ENCODER_PARTS, pipeline_options, transformer_config

_ENCODERS = "model.video.encoders"


def pipeline_settings(key: str, source: str, offline: bool) -> dict[str, Any] | None:
    """Its shape as Primus's keys; None if only the network could tell."""
    index, shape = (_read(key, source, name, offline) for name in ("model_index.json", "transformer/config.json"))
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
    index, shape = (_read(key, source, name, offline) for name in ("model_index.json", "transformer/config.json"))
    if index is None or shape is None:
        return
    ours = transformer_config(config.model) | {"image_dim": None} | pipeline_options(config.model)
    theirs = shape | {
        "boundary_ratio": index.get("boundary_ratio"),
        "expand_timesteps": bool(index.get("expand_timesteps")),
    }
    if changed := [name for name in ours if ours[name] != theirs.get(name)]:
        listed = "; ".join(
            f"{name} is {spell(ours[name])} here and {spell(theirs.get(name))} there" for name in changed
        )
        raise Refusal(f"{key}={source} is not {config.model.name}: {listed}. Choose the matching model=.")
    for name in config.model.video.transformers if Path(source).is_absolute() else ():
        if not tensor_files(Path(source, name), DIFFUSERS):
            raise Refusal(f"{key}={source} has no .safetensors files in {name}/. Save it with save_pretrained.")


def check_encoders(config: RunConfig, offline: bool) -> None:
    video = config.model.video
    if video.encoders is None:
        return
    _read(_ENCODERS, video.encoders, "model_index.json", offline)
    vae, text = (_read(_ENCODERS, video.encoders, f"{part}/config.json", offline) for part in ("vae", "text_encoder"))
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


def _read(key: str, source: str, name: str, offline: bool) -> dict[str, Any] | None:
    if (file := hub_file(key, source, name, offline)) is None:
        return None
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise Refusal(
            f"{key}={source} has no {name}. Give a diffusers pipeline, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        ) from None
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"Cannot read {file} as a pipeline's config: {error}.") from None
