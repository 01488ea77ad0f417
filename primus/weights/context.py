"""A model's context length and rotary scaling, as a `config.json` states them."""

from typing import Any

from primus.config.schema.model import Model
from primus.weights.architectures import Settings, context_length, language_fields, text_section

QWEN3_CONTEXT, _QWEN3_STATES = 32768, 40960
"""The length that Qwen3 was pretrained at, which its YaRN extends, and the longer one that its configs state."""
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}
_ORIGINAL = "original_max_position_embeddings"
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len")


def rope_of(fields: Settings) -> Settings:
    """Returns a config's rotary settings in one canonical form. Newer files nest what older files keep apart."""
    rope = dict(fields.get("rope_parameters") or fields.get("rope_scaling") or {})
    theta = rope.pop("rope_theta", fields.get("rope_theta", 10000))
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    if rope["rope_type"] == "yarn":
        defaults = _YARN_DEFAULTS | {_ORIGINAL: fields.get("max_position_embeddings")}
        rope = defaults | {name: value for name, value in rope.items() if value is not None}
    return {"rope_theta": theta, "rope_scaling": 1 if rope["rope_type"] == "default" else rope}


def stated_context(settings: Settings) -> int | None:
    """Returns the most tokens that the model is meant for, or None if its config does not say.

    A config that was given YaRN or dynamic scaling by hand often keeps the length that it had before.
    """
    context, scaling = context_length(settings), _scaling_of(settings)
    if context and scaling.get("rope_type") in ("yarn", "dynamic"):
        return max(context, int((scaling.get("factor") or 1) * (scaling.get(_ORIGINAL) or context)))
    return context


def unscaled_context(settings: Settings) -> int | None:
    """Returns the length that the model's rotary scaling extends, or that a new one should extend."""
    if original := _scaling_of(settings).get(_ORIGINAL):
        return original
    context = context_length(settings)
    return QWEN3_CONTEXT if context == _QWEN3_STATES and settings["model_type"].startswith("qwen3") else context


def takes_yarn(settings: Settings) -> bool:
    """Returns whether `model.rope_scaling` can give YaRN to a model that only its config describes."""
    is_qwen = str(text_section(settings).get("model_type")).startswith("qwen")
    return is_qwen and _scaling_of(settings).get("rope_type") in (None, "yarn")


def yarn_of(model: Model) -> Settings:
    return {"rope_type": "yarn", "factor": model.rope_scaling, _ORIGINAL: model.rope_original_len}


def with_context(settings: Settings, model: Model) -> Settings:
    """Changes a config in place, to have the YaRN and the context length that the keys of `model` ask for."""
    fields, context = text_section(settings), model.context_len or 0
    if model.rope_scaling != 1 and takes_yarn(settings):
        name = "rope_parameters" if fields.get("rope_parameters") else "rope_scaling"
        fields[name] = {key: value for key, value in (fields.get(name) or {}).items() if key != "type"} | yarn_of(model)
        context = max(context, int(model.rope_scaling * model.rope_original_len))
    elif context <= (stated_context(settings) or 0):
        return settings
    # These two kinds of scaling compute their tables from the stated length.
    if _scaling_of(settings).get("rope_type") not in ("dynamic", "longrope"):
        fields |= {name: context for name in _CONTEXT_FIELDS if name in language_fields(settings)}
    return settings


def _scaling_of(settings: Settings) -> dict[str, Any]:
    scaling = rope_of(language_fields(settings))["rope_scaling"]
    return {} if scaling == 1 else scaling
