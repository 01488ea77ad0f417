"""Finds what `checkpoint.init_from` names, and checks that it is the model being trained."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

from primus.config.convert import format_value, to_flat, updated
from primus.config.differences import differences, model_differences
from primus.config.keys import PINS, tagged
from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.effects import STATE
from primus.config.schema.model import Model
from primus.config.schema.training import Data
from primus.data.tokenizer import has_tokenizer, needs_network, tokenizer_fingerprint
from primus.errors import Refusal
from primus.io.hub import hub_file, hub_has, refresh
from primus.io.hub_failures import Unreachable
from primus.plugins import family_of
from primus.runs.checkpoints import POSITION, TEMPLATE, TOKENIZER, checkpoint_config, checkpoint_dir
from primus.runs.folder import RunFolder
from primus.runs.steps import step_meant
from primus.weights.adapter import underlying_model
from primus.weights.architectures import HUGGING_FACE, Settings, stated_sizes, text_section
from primus.weights.base import base_of, require_base
from primus.weights.hf_config import KEYS, hf_config, rope_of, stated_fields
from primus.weights.shards import TRANSFORMERS
from primus.weights.snapshots import Files, weight_files
from primus.weights.tensor_names import check_tensors, untied_if_stored_so

LORA_KEYS = tuple(key for key in tagged(STATE) if key.startswith("lora."))
INIT_FROM, INIT_STEP, REVISION = "checkpoint.init_from", "checkpoint.init_step", "checkpoint.revision"
MAX_CONFIG_BYTES = 8 * 2**20
_YARN = "model.mla.yarn"
_ROTARY = ("model.rope_", _YARN)
_OF_THE_PROMPT = ("data.tokenizer", "data.chat_template", "data.template_date", "data.template_kwargs.")


def resolve_source(config: RunConfig, given: frozenset[str]) -> RunConfig:
    """Makes a folder's path absolute, and takes the tokenizer or encoders that the weights were trained with."""
    source, family = name_or_absolute(config.checkpoint.init_from or ""), family_of(config)
    if config.checkpoint.revision and Path(source).is_absolute():
        raise Refusal(f"{REVISION} is for a name on the Hub, and {source} is a folder. Leave it out.")
    if (run := RunFolder(Path(source))).holds_run():
        changes = _from_run(config, run, family.encoder_key, given)
    else:
        changes = family.check_weights(config, source, given)
    return updated(config, {INIT_FROM: source} | _not_given(changes, given - {REVISION}))


def check_model_folder(config: RunConfig, source: str, given: frozenset[str]) -> dict[str, Any]:
    """Of a `transformers` model, here or on the Hub. Returns the keys that it decides."""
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
    """Plans go by the cache. A run that starts takes what the branch has now."""
    place = functools.partial(hub_file, INIT_FROM, source, "config.json", revision=config.checkpoint.revision)
    if (cached := place(offline=True)) and not config.dry_run:
        refresh(INIT_FROM, source, "config.json", config.checkpoint.revision)
    newest = place(offline=config.dry_run)
    if cached and newest and config.model.hf.source == source and cached.read_bytes() != newest.read_bytes():
        raise Refusal(f"{source}'s config.json has changed on the Hub. Run the command again to plan by the new one.")
    return newest


def _require_safetensors(source: str, commit: str) -> None:
    names = [f"{TRANSFORMERS}.safetensors", f"{TRANSFORMERS}.safetensors.index.json"]
    with contextlib.suppress(Unreachable):  # the nodes may reach it
        if not hub_has(INIT_FROM, source, names, commit):
            raise Refusal(
                f"{source} has no weights in safetensors. Load it with transformers, write it with save_pretrained, "
                f"and give that folder; or start from scratch with {INIT_FROM}=null."
            )


def is_placeholder(source: str) -> bool:
    """An empty file in place of the weights, so that a dry run can try a config before they are downloaded."""
    file = Path(source, f"{TRANSFORMERS}.safetensors")
    return os.path.isfile(file) and not file.stat().st_size  # noqa: PTH113


def pretrained_files(config: RunConfig) -> Files:
    return weight_files(config, INIT_FROM, config.checkpoint.init_from or "", config.checkpoint.revision)


def pretrained_folder(config: RunConfig) -> Path:
    """Downloads the weights if they are not here yet."""
    return pretrained_files(config).folder()


def code_files(config: RunConfig) -> Files:
    """Returns the Python files of a named model's repository."""
    source, checkpoint = config.model.hf.source or "", config.checkpoint
    revision = checkpoint.revision if checkpoint.init_from in (source, None) else None
    return Files("model", source, revision, ("config.json", "*.py"))


def code_folder(config: RunConfig) -> Path:
    """Downloads the model's code if it is not here yet."""
    return code_files(config).folder()


def _not_given(changes: dict[str, Any], given: frozenset[str]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key not in given}


def _from_run(config: RunConfig, run: RunFolder, encoder_key: str, given: frozenset[str]) -> dict[str, Any]:
    step = step_meant(run, config.checkpoint.init_step, f"{INIT_STEP}=")
    earlier, checkpoint = checkpoint_config(run, step), checkpoint_dir(run, step)
    before = to_flat(earlier)
    pins = [pin for pin, source in PINS.items() if source == encoder_key and encoder_key not in given]
    kept = {key: before[key] for key in (encoder_key, *pins)}
    # Stretching the rotary embedding is how a model is taught longer contexts, so a key or another model= may.
    if earlier.model.name == config.model.name:
        kept |= {key: value for key, value in before.items() if key.startswith(_ROTARY)}
    if config.model.has_latent_attention and earlier.model.has_latent_attention:
        stretched = "model.rope_scaling" in given and config.model.rope_scaling != earlier.model.rope_scaling
        kept[_YARN] = config.model.mla.yarn if config.model.mla.yarn is not None else earlier.uses_yarn or stretched
    kept |= {key: value for key, value in balancing_handed_on(earlier.model).items() if value}
    if changed := model_differences(earlier, updated(config, _not_given(kept, given))):
        raise Refusal(f"{INIT_FROM}={run.path} is another model ({earlier.model.name}): {'; '.join(changed)}.")
    if earlier.lora.rank and earlier.lora != config.lora:
        raise Refusal(
            f"{INIT_FROM}={run.path} trained a LoRA: {'; '.join(differences(earlier, config, LORA_KEYS))}. "
            "Use the same, or start from its `export --merge`."
        )
    if earlier.lora.rank and earlier.backend.name != config.backend.name:
        raise Refusal(
            f"{INIT_FROM}={run.path} trained a LoRA with backend={earlier.backend.name}. "
            "Use the same, or start from its `export --merge`."
        )
    require_base(config, base_of(checkpoint))
    if encoder_key == "data.tokenizer" and encoder_key not in given:
        kept |= _tokenizer_and_template(earlier, checkpoint, given)
    return kept


def balancing_handed_on(model: Model) -> dict[str, Any]:
    """Returns how a run's experts go on being balanced. Where it did nothing, the model's defaults apply again."""
    moe = model.moe
    own: dict[str, Any] = {
        "group_score": moe.group_score,
        "bias_rate": moe.bias_rate or None,
        "aux_loss": moe.aux_loss or None,
    }
    own |= {"aux_scope": moe.aux_scope if moe.aux_loss else None}
    return {f"model.moe.{name}": value for name, value in own.items()}


def _tokenizer_and_template(earlier: Config, checkpoint: Path, given: frozenset[str]) -> dict[str, Any]:
    """Returns them as the run named them, or the checkpoint's copies where the originals are gone or have changed."""
    from primus.data.chat.template import template_text  # with Jinja

    data, flat = earlier.data, to_flat(earlier)
    kept = {key: flat[key] for key in flat if key.startswith(_OF_THE_PROMPT)}
    copy, is_pinned = checkpoint / TOKENIZER, bool(data.tokenizer_revision)
    if copy.is_dir() and not is_pinned and not _has_same_tokenizer(data, copy):
        kept["data.tokenizer"] = str(copy)
    if (template := checkpoint / TEMPLATE).is_file() and "data.chat_template" not in given:
        try:
            now = template_text(updated(data, {"tokenizer": kept["data.tokenizer"], "template_sha256": None}))
        except Refusal:
            now = None
        kept |= {} if now == template.read_bytes().decode() else {"data.chat_template": str(template)}
    return kept


def _has_same_tokenizer(data: Data, copy: Path) -> bool:
    try:
        is_here = not needs_network(data.tokenizer)
        return is_here and tokenizer_fingerprint(data) == tokenizer_fingerprint(updated(data, {"tokenizer": str(copy)}))
    except Refusal:
        return False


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


def _refuse_quantised(source: str, settings: Settings) -> None:
    if stated := settings.get("quantization_config") or text_section(settings).get("quantization_config"):
        method = f" ({stated['quant_method']})" if isinstance(stated, dict) and "quant_method" in stated else ""
        raise Refusal(
            f"{INIT_FROM}={source} holds quantised weights{method}. Give a BF16 or float32 copy, "
            f"or start from scratch with {INIT_FROM}=null."
        )


def _check_sizes(config: RunConfig, source: str, settings: Settings) -> None:
    ours, theirs = (
        {"type": each.get("model_type")} | {f"model.{key}": size for key, size in stated_sizes(each).items()}
        for each in (hf_config(config), settings)
    )
    if not config.model.tie_embeddings:  # an output layer of its own is then looked for as the weights load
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
    """What the weights decide, once the rest is seen to agree."""
    settings = untied_if_stored_so(read_settings(config_file), config_file.parent)
    if "model.tie_embeddings" in given and not config.model.tie_embeddings and not Path(source).is_absolute():
        settings |= {"tie_word_embeddings": False}  # only its weights can tell, which may be on the nodes alone
    _refuse_quantised(source, settings)
    if config.model.family == HUGGING_FACE:
        _check_sizes(config, source, settings)
        return {}
    theirs, decided = _comparable(settings), dict[str, Any]()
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
    """A null `q_lora_rank` says something: that the query has no low-rank projection."""
    rank = {name: fields[name] for name in fields.keys() & {"q_lora_rank"}}
    return stated_fields(fields) | rank | rope_of(fields)
