"""Finds what `checkpoint.init_from` names, and checks that it is the model being trained."""

import json
import os
from pathlib import Path
from typing import Any

from primus.config.convert import differences, model_differences, spell, to_flat, updated
from primus.config.places import name_or_absolute
from primus.config.schema import RunConfig
from primus.data.hub_access import hub_file, local_copy
from primus.errors import Refusal
from primus.plugins import family_of
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.weights.hf_config import KEYS, hf_config, rope_of
from primus.weights.pipeline import ENCODER_PARTS
from primus.weights.shards import TRANSFORMERS, tensor_files

LORA_KEYS = ("lora.rank", "lora.alpha", "lora.targets")
INIT_FROM = "checkpoint.init_from"
_YARN = "model.mla.yarn"
_ROTARY = ("model.rope_", _YARN)


def resolve_source(config: RunConfig, given: frozenset[str]) -> RunConfig:
    """Makes a folder's path absolute, and takes the tokenizer or encoders that the weights were trained with."""
    source, family = name_or_absolute(config.checkpoint.init_from or ""), family_of(config)
    if (run := RunFolder(Path(source))).holds_run():
        changes = _from_run(config, run, family.companion, given)
    else:
        changes = family.check_weights(config, source, given)
    return updated(config, {INIT_FROM: source} | _not_given(changes, given))


def check_model_folder(config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
    """Of a `transformers` model, here or on the Hub. Returns the keys that it decides."""
    changes: dict[str, Any] = {"data.tokenizer": source}
    if Path(source).is_absolute():
        _require_model_folder(Path(source))
        changes = changes if Path(source, "tokenizer.json").is_file() else {}
        changes |= _from_config_file(config, source, Path(source, "config.json"), given)
        if not (config.dry_run and is_placeholder(source)):
            tensor_files(Path(source), TRANSFORMERS)
    elif (config_file := hub_file(INIT_FROM, source, "config.json", config.dry_run)) is not None:
        changes |= _from_config_file(config, source, config_file, given)
    return changes


def is_placeholder(source: str) -> bool:
    """An empty file in place of the weights, so that a dry run can try a config before they are downloaded."""
    file = Path(source, f"{TRANSFORMERS}.safetensors")
    return os.path.isfile(file) and not file.stat().st_size  # noqa: PTH113


def download(config: RunConfig, *, with_weights: bool) -> None:
    """Brings whatever is named on the Hub into its cache."""
    if with_weights and config.checkpoint.init_from:
        pretrained_folder(config)
    if config.needs_encoders:
        named_encoders(config)


def pretrained_folder(config: RunConfig) -> Path:
    """Downloads the weights if they are not here yet."""
    return local_copy(INIT_FROM, config.checkpoint.init_from or "", list(family_of(config).weight_files))


def named_encoders(config: RunConfig) -> Path | None:
    """The folder of `model.video.encoders`, downloaded if need be."""
    source, wanted = config.model.video.encoders, ["model_index.json", *(f"{part}/*" for part in ENCODER_PARTS)]
    return local_copy("model.video.encoders", source, wanted) if source else None


def _not_given(changes: dict[str, Any], given: frozenset[str]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key not in given}


def _from_run(config: RunConfig, run: RunFolder, companion: str, given: frozenset[str]) -> dict[str, Any]:
    if not run.saved_steps():
        raise Refusal(f"{INIT_FROM}={run.path} has no checkpoint. Train it with checkpoint.every set.")
    earlier = trained_config(run)
    before = to_flat(earlier)
    kept = {companion: before[companion]}
    # Stretching the rotary embedding is how a model is taught longer contexts, so a key or another model= may.
    if earlier.model.name == config.model.name:
        kept |= {key: value for key, value in before.items() if key.startswith(_ROTARY)}
    if config.model.has_latent_attention and earlier.model.has_latent_attention:
        stretched = "model.rope_scaling" in given and config.model.rope_scaling != earlier.model.rope_scaling
        kept[_YARN] = config.model.mla.yarn if config.model.mla.yarn is not None else earlier.uses_yarn or stretched
    if changed := [each for each in model_differences(earlier, config) if not each.startswith(_ROTARY)]:
        raise Refusal(f"{INIT_FROM}={run.path} is another model ({earlier.model.name}): {'; '.join(changed)}.")
    if earlier.lora.rank and earlier.lora != config.lora:
        raise Refusal(
            f"{INIT_FROM}={run.path} trained a LoRA: {'; '.join(differences(earlier, config, LORA_KEYS))}. "
            "Use the same, or start from its `export --merge`."
        )
    return kept


def _require_model_folder(path: Path) -> None:
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        raise Refusal(f"{INIT_FROM}={path} is not a folder. Give a Hugging Face name or folder, or a run's folder.")
    if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
        raise Refusal(
            f"{INIT_FROM}={path} is neither a run's folder nor a model with config.json and .safetensors files. "
            "transformers writes those with save_pretrained."
        )


def _from_config_file(config: RunConfig, source: str, config_file: Path, given: frozenset[str]) -> dict[str, Any]:
    """What the weights decide, once the rest is seen to agree."""
    try:
        theirs = _comparable(json.loads(config_file.read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise Refusal(f"Cannot read {config_file} as a model's config: {error}.") from None
    decided: dict[str, Any] = {}
    if config.model.has_latent_attention:
        yarn = theirs["rope_scaling"] if theirs["rope_scaling"] != 1 else {}
        decided = {_YARN: bool(yarn)} | ({"model.mla.yarn_mscale": yarn["mscale"]} if yarn.get("mscale") else {})
    _check_config(updated(config, _not_given(decided, given)), source, theirs)
    return decided


def _check_config(config: RunConfig, source: str, theirs: dict[str, Any]) -> None:
    ours = _comparable(hf_config(config))
    if theirs.get("model_type") != ours["model_type"]:
        raise Refusal(
            f"{INIT_FROM}={source} is a {theirs.get('model_type')} model, and {config.model.name} is a "
            f"{ours['model_type']}. Choose the matching model=."
        )
    if "quantization_config" in theirs:
        raise Refusal(f"{INIT_FROM}={source} holds quantised weights. Give a BF16 or float32 copy.")
    theirs |= {"mlp_bias": theirs.get("mlp_bias") or None}
    changed = [
        f"{KEYS.get(name, name)} is {spell(ours.get(name))} here and {spell(theirs[name])} there"
        for name in (*KEYS, "hidden_act", "attention_bias", "mlp_bias")
        if name in theirs and (name in ours or name == "mlp_bias") and ours.get(name) != theirs[name]
    ]
    if changed:
        raise Refusal(
            f"{INIT_FROM}={source} is not {config.model.name}: {'; '.join(changed)}. "
            "Choose the matching model=, or set these keys."
        )


def _comparable(fields: dict[str, Any]) -> dict[str, Any]:
    stated = {name: value for name, value in fields.items() if value is not None or name == "q_lora_rank"}
    return stated | rope_of(fields)
