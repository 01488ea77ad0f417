"""Finds what `checkpoint.init_from` names, and checks that it is the model being trained."""

import json
import os
from pathlib import Path
from typing import Any

from primus.config.convert import model_differences, spell, updated
from primus.config.schema import RunConfig
from primus.data.hub_access import TIMEOUT_SECONDS, explaining_the_hub
from primus.errors import Refusal
from primus.runs.checkpoints import saved_steps
from primus.runs.folder import RunFolder
from primus.weights.hf_config import KEYS, hf_config

_KEY = "checkpoint.init_from"


def settle_source(config: RunConfig, *, keep_tokenizer: bool, offline: bool) -> RunConfig:
    """Makes a folder's path absolute, and takes the tokenizer that the weights were trained with."""
    source = config.checkpoint.init_from
    if source is None:
        return config
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
    if source.startswith(("/", ".", "~")) or os.path.lexists(path):
        source, tokenizer = str(path), _check_folder(config, path)
    else:
        tokenizer = source
        if (config_file := _hub_config(source, offline)) is not None:
            _check_config(config, source, config_file)
    changes = {} if keep_tokenizer or tokenizer is None else {"data.tokenizer": tokenizer}
    return updated(config, {_KEY: source, **changes})


def download(config: RunConfig, *, with_weights: bool) -> None:
    """Brings whatever is named on the Hub into its cache."""
    if with_weights and config.checkpoint.init_from:
        pretrained_folder(config)


def pretrained_folder(config: RunConfig) -> Path:
    """Downloads the weights if they are not here yet."""
    wanted = ["transformer*/*"] if config.model.is_video else ["config.json", "model*.safetensors*"]
    return local_copy(_KEY, config.checkpoint.init_from or "", wanted)


def local_copy(key: str, source: str, patterns: list[str]) -> Path:
    if Path(source).is_absolute():
        return Path(source)
    from huggingface_hub import snapshot_download

    with explaining_the_hub(key, source, source):
        return Path(snapshot_download(source, allow_patterns=patterns))


def _check_folder(config: RunConfig, path: Path) -> str | None:
    """Returns the tokenizer that goes with it, if it has one."""
    if (run := RunFolder(path)).holds_run():
        earlier = run.read_config()
        if not saved_steps(run):
            raise Refusal(f"{_KEY}={path} has no checkpoint. Train it with checkpoint.every set.")
        # Stretching the rotary embedding is how a model is taught longer contexts.
        if changed := [each for each in model_differences(earlier, config) if not each.startswith("model.rope_")]:
            raise Refusal(f"{_KEY}={path} is another model ({earlier.model.name}): {'; '.join(changed)}.")
        return earlier.data.tokenizer
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        raise Refusal(f"{_KEY}={path} is not a folder. Give a Hugging Face name or folder, or a run's folder.")
    if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
        raise Refusal(
            f"{_KEY}={path} is neither a run's folder nor a model with config.json and .safetensors files. "
            "transformers writes those with save_pretrained."
        )
    _check_config(config, str(path), path / "config.json")
    return str(path) if (path / "tokenizer.json").is_file() else None


def _hub_config(name: str, offline: bool) -> Path | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    with explaining_the_hub(_KEY, name, name):
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached)
        if offline:
            return None
        # A download retries for half a minute where there is no network; this asks once.
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=TIMEOUT_SECONDS)
        return Path(hf_hub_download(name, "config.json"))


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
