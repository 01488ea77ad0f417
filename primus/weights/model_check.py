"""Checks that the `transformers` model that a run starts from is the model being trained."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

from primus.config.convert import format_value, updated
from primus.config.schema import RunConfig
from primus.data.tokenizer import has_tokenizer
from primus.errors import Refusal
from primus.io.hub import hub_file, hub_has, refresh
from primus.io.hub_failures import Unreachable
from primus.runs.checkpoints import POSITION
from primus.weights.adapter import underlying_model
from primus.weights.architectures import HUGGING_FACE, Settings, stated_sizes, text_section, without_runtime_fields
from primus.weights.context import rope_of
from primus.weights.hf_config import KEYS, hf_config, stated_fields
from primus.weights.model_types import under_library_type
from primus.weights.quantisation import quantisation_of
from primus.weights.shards import TRANSFORMERS
from primus.weights.snapshots import weight_files
from primus.weights.source import INIT_FROM, REVISION
from primus.weights.tensor_names import check_tensors, untied_if_stored_so

MAX_CONFIG_BYTES = 8 * 2**20
YARN = "model.mla.yarn"


def check_model_folder(config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
    """Checks a `transformers` model, in a folder or on the Hub, against the config. Returns the keys that it
    decides."""
    changes: dict[str, Any] = {"data.tokenizer": source}
    if below := underlying_model(source):
        of_base = check_model_folder(updated(config, {REVISION: below[1]}), below[0], given) | {REVISION: None}
        return of_base | (changes if has_tokenizer(source) else {})
    if Path(source).is_absolute():
        _require_model_folder(Path(source))
        changes = changes if has_tokenizer(source) else {}
        changes |= _from_config_file(config, source, Path(source, "config.json"), given)
        if not (config.dry_run and is_placeholder(source)):
            check_tensors(config, source, Path(source))
    elif config_file := _newest_config(config, source):
        changes |= _from_config_file(config, source, config_file, given)
        changes[REVISION] = commit = config_file.parent.name  # the cache keeps each commit in a folder of that name
        if not config.dry_run:
            _require_safetensors(source, commit)
        if cached := weight_files(config, INIT_FROM, source, commit).cached():
            check_tensors(config, source, cached)
    return changes


def _newest_config(config: RunConfig, source: str) -> Path | None:
    """Returns the model's `config.json` in the cache.

    A dry run goes by what is cached. A run that starts first fetches what the branch has now.
    """
    place = functools.partial(hub_file, INIT_FROM, source, "config.json", revision=config.checkpoint.revision)
    if (cached := place(offline=True)) and not config.dry_run:
        refresh(INIT_FROM, source, "config.json", config.checkpoint.revision)
    newest = place(offline=config.dry_run)
    if cached and newest and config.model.hf.source == source and cached.read_bytes() != newest.read_bytes():
        raise Refusal(f"{source}'s config.json has changed on the Hub. Run the command again to plan by the new one.")
    return newest


def _require_safetensors(source: str, commit: str) -> None:
    names = [f"{TRANSFORMERS}.safetensors", f"{TRANSFORMERS}.safetensors.index.json"]
    with contextlib.suppress(Unreachable):  # the nodes may reach the Hub
        if not hub_has(INIT_FROM, source, names, commit):
            raise Refusal(
                f"{source} has no weights in safetensors. Load it with transformers, write it with save_pretrained, "
                f"and give that folder; or start from scratch with {INIT_FROM}=null."
            )


def is_placeholder(source: str) -> bool:
    """Returns whether an empty file stands in for the weights, so that a dry run can try a config without them."""
    file = Path(source, f"{TRANSFORMERS}.safetensors")
    return os.path.isfile(file) and not file.stat().st_size  # noqa: PTH113


def not_given(changes: dict[str, Any], given: frozenset[str]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key not in given}


def _require_model_folder(path: Path) -> None:
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        raise Refusal(f"{INIT_FROM}={path} is not a folder. Give a Hugging Face name or folder, or a run's folder.")
    if (path / POSITION).is_file():
        raise Refusal(f"{INIT_FROM}={path} is a checkpoint outside a run. Move it to FOLDER/checkpoints/step-N.")
    if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
        raise Refusal(
            f"{INIT_FROM}={path} is neither a run's folder nor a model with config.json and .safetensors files. "
            "transformers writes those with save_pretrained."
        )


def read_settings(config_file: Path) -> Settings:
    try:
        if config_file.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is over {MAX_CONFIG_BYTES // 2**20} MiB")
        if not isinstance(settings := json.loads(config_file.read_bytes()), dict):
            raise ValueError("it holds no fields")
        rope_of(text_section(settings))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise Refusal(f"Cannot read {config_file} as a model's config: {error}.") from None
    return settings


def _check_sizes(config: RunConfig, source: str, settings: Settings) -> None:
    ours, theirs = (
        {"type": each.get("model_type")} | {f"model.{key}": size for key, size in stated_sizes(each).items()}
        for each in (hf_config(config), settings)
    )
    if not config.model.tie_embeddings:  # an untied output layer is then looked for as the weights load
        theirs.pop("model.tie_embeddings", None)
    if changed := [
        f"{key} is {format_value(ours.get(key))} here and {format_value(size)} there"
        for key, size in theirs.items()
        if ours.get(key) != size
    ]:
        raise Refusal(
            f"{INIT_FROM}={source} is not {config.model.name}: {'; '.join(changed)}. "
            f"Leave out model= and its sizes, or start from scratch with {INIT_FROM}=null."
        )


def _from_config_file(config: RunConfig, source: str, config_file: Path, given: frozenset[str]) -> dict[str, Any]:
    """Refuses a `config.json` that disagrees with the run's model, and returns the keys that the weights decide."""
    settings = untied_if_stored_so(read_settings(config_file), config_file.parent)
    if "model.tie_embeddings" in given and not config.model.tie_embeddings and not Path(source).is_absolute():
        settings |= {"tie_word_embeddings": False}  # only its weights can tell, which may be on the nodes alone
    quantisation_of(source, settings)  # this refuses a method that cannot be dequantised
    settings = settings if config.model.trust_remote_code else under_library_type(settings)
    if config.model.family == HUGGING_FACE:
        _check_sizes(config, source, settings)
        # A model of `conf/model` gives way to the weights in every field that is no size, such as the rotary scaling.
        return {} if config.model.hf.source else {"model.hf.config": json.dumps(without_runtime_fields(settings))}
    theirs, decided = _comparable(settings), dict[str, Any]()
    if config.model.has_latent_attention:
        yarn = theirs["rope_scaling"] if theirs["rope_scaling"] != 1 else {}
        decided = {YARN: bool(yarn)} | ({"model.mla.yarn_mscale": yarn["mscale"]} if yarn.get("mscale") else {})
    if "model.rope_theta" in given:  # the run extends the context
        del theirs["rope_theta"]
    if given & {"model.rope_scaling", "model.rope_original_len", YARN}:
        del theirs["rope_scaling"]
    _check_config(updated(config, not_given(decided, given)), source, theirs)
    return decided


def _check_config(config: RunConfig, source: str, theirs: dict[str, Any]) -> None:
    ours = _comparable(hf_config(config))
    if theirs.get("model_type") != ours["model_type"]:
        raise Refusal(
            f"{INIT_FROM}={source} is a {theirs.get('model_type')} model, and {config.model.name} is a "
            f"{ours['model_type']}. Use model={source}."
        )
    theirs |= {"mlp_bias": theirs.get("mlp_bias") or None}
    changed = [
        f"{KEYS.get(name, name)} is {format_value(ours.get(name))} here and {format_value(theirs[name])} there"
        for name in (*KEYS, "hidden_act", "attention_bias", "mlp_bias")
        if name in theirs and (name in ours or name == "mlp_bias") and ours.get(name) != theirs[name]
    ]
    if changed:
        raise Refusal(
            f"{INIT_FROM}={source} is not {config.model.name}: {'; '.join(changed)}. "
            f"Use model={source} without other sizes, or start from scratch with {INIT_FROM}=null."
        )


def _comparable(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields in one canonical form.

    A null `q_lora_rank` is kept, since it says that the query has no low-rank projection.
    """
    rank = {name: fields[name] for name in fields.keys() & {"q_lora_rank"}}
    return stated_fields(fields) | rank | rope_of(fields)
