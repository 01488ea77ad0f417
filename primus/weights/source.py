"""Finds what `checkpoint.init_from` names, and checks that it is the model being trained."""

import json
import os
from pathlib import Path
from typing import Any

from primus.config.convert import differences, model_differences, spell, to_flat, updated
from primus.config.places import name_or_absolute
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.runs.checkpoints import saved_steps
from primus.runs.folder import RunFolder
from primus.weights.hf_config import KEYS, hf_config
from primus.weights.hub import hub_file, local_copy
from primus.weights.pipeline import check_pipeline
from primus.weights.wan import ENCODER_PARTS

LORA_KEYS = ("lora.rank", "lora.alpha", "lora.targets")
_KEY = "checkpoint.init_from"


def settle_source(config: RunConfig, given: frozenset[str], *, offline: bool) -> RunConfig:
    """Makes a folder's path absolute, and takes the tokenizer or encoders that the weights were trained with."""
    source = name_or_absolute(config.checkpoint.init_from or "")
    companion = "model.video.encoders" if config.model.is_video else "data.tokenizer"
    changes: dict[str, Any] = {companion: source}
    if (run := RunFolder(Path(source))).holds_run():
        changes = _from_run(config, run, companion)
    elif config.model.is_video:
        check_pipeline(config, _KEY, source, offline)
        if Path(source).is_absolute() and not (Path(source) / "vae").is_dir():
            changes = {}
    elif Path(source).is_absolute():
        changes = changes if _check_folder(config, Path(source)) else {}
    elif (config_file := hub_file(_KEY, source, "config.json", offline)) is not None:
        _check_config(config, source, config_file)
    return updated(config, {_KEY: source} | {key: value for key, value in changes.items() if key not in given})


def download(config: RunConfig, *, with_weights: bool) -> None:
    """Brings whatever is named on the Hub into its cache."""
    if with_weights and config.checkpoint.init_from:
        pretrained_folder(config)
    if config.needs_encoders:
        named_encoders(config)


def pretrained_folder(config: RunConfig) -> Path:
    """Downloads the weights if they are not here yet."""
    wanted = ["transformer*/*"] if config.model.is_video else ["config.json", "model*.safetensors*"]
    return local_copy(_KEY, config.checkpoint.init_from or "", wanted)


def named_encoders(config: RunConfig) -> Path | None:
    """The folder of `model.video.encoders`, downloaded if need be."""
    source, wanted = config.model.video.encoders, ["model_index.json", *(f"{part}/*" for part in ENCODER_PARTS)]
    return local_copy("model.video.encoders", source, wanted) if source else None


def _from_run(config: RunConfig, run: RunFolder, companion: str) -> dict[str, Any]:
    earlier = run.read_config()
    if not saved_steps(run):
        raise Refusal(f"{_KEY}={run.path} has no checkpoint. Train it with checkpoint.every set.")
    # Stretching the rotary embedding is how a model is taught longer contexts.
    if changed := [each for each in model_differences(earlier, config) if not each.startswith("model.rope_")]:
        raise Refusal(f"{_KEY}={run.path} is another model ({earlier.model.name}): {'; '.join(changed)}.")
    if earlier.lora.rank and earlier.lora != config.lora:
        raise Refusal(
            f"{_KEY}={run.path} trained a LoRA: {'; '.join(differences(earlier, config, LORA_KEYS))}. "
            "Use the same, or start from its `export --merge`."
        )
    return {companion: to_flat(earlier)[companion]}


def _check_folder(config: RunConfig, path: Path) -> bool:
    """Returns whether it has a tokenizer."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        raise Refusal(f"{_KEY}={path} is not a folder. Give a Hugging Face name or folder, or a run's folder.")
    if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
        raise Refusal(
            f"{_KEY}={path} is neither a run's folder nor a model with config.json and .safetensors files. "
            "transformers writes those with save_pretrained."
        )
    _check_config(config, str(path), path / "config.json")
    return (path / "tokenizer.json").is_file()


def _check_config(config: RunConfig, source: str, config_file: Path) -> None:
    try:
        theirs = _comparable(json.loads(config_file.read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise Refusal(f"Cannot read {config_file} as a model's config: {error}.") from None
    ours = _comparable(hf_config(config))
    if theirs.get("model_type") != ours["model_type"]:
        raise Refusal(
            f"{_KEY}={source} is a {theirs.get('model_type')} model, and {config.model.name} is a "
            f"{ours['model_type']}. Choose the matching model=."
        )
    if "quantization_config" in theirs:
        raise Refusal(f"{_KEY}={source} holds quantised weights. Give a BF16 or float32 copy.")
    theirs |= {"mlp_bias": theirs.get("mlp_bias") or None}
    changed = [
        f"{KEYS.get(name, name)} is {spell(ours.get(name))} here and {spell(theirs[name])} there"
        for name in (*KEYS, "hidden_act", "attention_bias", "mlp_bias")
        if name in theirs and (name in ours or name == "mlp_bias") and ours.get(name) != theirs[name]
    ]
    if changed:
        raise Refusal(
            f"{_KEY}={source} is not {config.model.name}: {'; '.join(changed)}. "
            "Choose the matching model=, or set these keys."
        )


def _comparable(fields: dict[str, Any]) -> dict[str, Any]:
    """With the rotary settings in one spelling: transformers 5 nests what 4 keeps apart."""
    rope = dict(fields.get("rope_parameters") or fields.get("rope_scaling") or {})
    theta = rope.pop("rope_theta", fields.get("rope_theta", 10000))
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    stated = {name: value for name, value in fields.items() if value is not None or name == "q_lora_rank"}
    return stated | {"rope_theta": theta, "rope_scaling": 1 if rope["rope_type"] == "default" else rope}
