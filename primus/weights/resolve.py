"""Finds what `checkpoint.init_from` names, and takes over the settings that those weights were trained with."""

from pathlib import Path
from typing import Any

from primus.config.convert import to_flat, updated
from primus.config.differences import differences, model_differences
from primus.config.keys import PINS
from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.config.schema.model import Model
from primus.data.tokenizer import needs_network, tokenizer_fingerprint
from primus.errors import Refusal
from primus.plugins import family_of
from primus.runs.checkpoints import TEMPLATE, TOKENIZER, checkpoint_config, checkpoint_dir
from primus.runs.folder import RunFolder
from primus.runs.steps import step_meant
from primus.weights.base import base_of, require_base
from primus.weights.model_check import YARN, not_given
from primus.weights.source import INIT_FROM, INIT_STEP, LORA_KEYS, REVISION

_ROTARY = ("model.rope_", YARN)
_PROMPT_KEYS = ("data.tokenizer", "data.chat_template", "data.template_date", "data.template_kwargs.")


def resolve_source(config: RunConfig, given: frozenset[str]) -> RunConfig:
    """Makes a folder's path absolute, and takes the tokenizer or encoders that the weights were trained with."""
    source, family = name_or_absolute(config.checkpoint.init_from or ""), family_of(config)
    if config.checkpoint.revision and Path(source).is_absolute():
        raise Refusal(f"{REVISION} is for a name on the Hub, and {source} is a folder. Leave it out.")
    if (run := RunFolder(Path(source))).holds_run():
        changes = _from_run(config, run, family.encoder_key, given)
    else:
        changes = family.check_weights(config, source, given)
    return updated(config, {INIT_FROM: source} | not_given(changes, given - {REVISION}))


def _from_run(config: RunConfig, run: RunFolder, encoder_key: str, given: frozenset[str]) -> dict[str, Any]:
    """Refuses a run whose model or LoRA is not the config's, and returns the keys that its checkpoint hands on."""
    step = step_meant(run, config.checkpoint.init_step, f"{INIT_STEP}=")
    earlier, checkpoint = checkpoint_config(run, step), checkpoint_dir(run, step)
    before = to_flat(earlier)
    pins = [pin for pin, source in PINS.items() if source == encoder_key and encoder_key not in given]
    kept = {key: before[key] for key in (encoder_key, *pins)}
    # A model learns longer contexts under a stretched rotary embedding, so a key or another model= may change it.
    if earlier.model.name == config.model.name:
        kept |= {key: value for key, value in before.items() if key.startswith(_ROTARY)}
    if config.model.has_latent_attention and earlier.model.has_latent_attention:
        stretched = "model.rope_scaling" in given and config.model.rope_scaling != earlier.model.rope_scaling
        kept[YARN] = config.model.mla.yarn if config.model.mla.yarn is not None else earlier.uses_yarn or stretched
    kept |= {key: value for key, value in balancing_handed_on(earlier.model).items() if value}
    if changed := model_differences(earlier, updated(config, not_given(kept, given))):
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
    """Returns the keys with which a trained model's experts go on being balanced.

    A key is None where the earlier run did no balancing, so that the model's default applies again.
    """
    moe = model.moe
    own: dict[str, Any] = {
        "group_score": moe.group_score,
        "bias_rate": moe.bias_rate or None,
        "aux_loss": moe.aux_loss or None,
    }
    own |= {"aux_scope": moe.aux_scope if moe.aux_loss else None}
    return {f"model.moe.{name}": value for name, value in own.items()}


def _tokenizer_and_template(earlier: Config, checkpoint: Path, given: frozenset[str]) -> dict[str, Any]:
    """Returns the earlier run's keys for its tokenizer and chat template.

    They name the checkpoint's copies if the originals are gone or have changed.
    """
    from primus.data.chat.template import template_text  # with Jinja

    data, flat = earlier.data, to_flat(earlier)
    kept = {key: flat[key] for key in flat if key.startswith(_PROMPT_KEYS)}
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
