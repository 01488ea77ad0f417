"""What the transformers backend can run, and a run in that library's terms. This module imports no torch."""

import re
from typing import Any

from primus.backends.checks import check_kind
from primus.backends.transformers.installed import check_class
from primus.config import keys
from primus.config.convert import format_value
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.families.network import is_counted_exactly
from primus.weights import architectures
from primus.weights.architectures import HUGGING_FACE, Settings
from primus.weights.balancing import AUX_WEIGHT, LARGE_AUX_WEIGHT, USUAL_AUX_WEIGHT
from primus.weights.hf_config import differences, hf_config
from primus.weights.routed_experts import why_experts_keep_their_code

_SEES_AHEAD = {"is_causal": (False,), "use_bidirectional_attention": (True, "all"), "attn_type": ("bi",)}
_ENCODERS = re.compile(r"bert(?!-decoder)|^(big_bird|cpmant|data2vec-text|electra|ernie|reformer|roformer|xmod)$")
"""The types that have a class for causal language models, which is causal only if the config says `is_decoder`."""
_WITHOUT_ATTENTION = ("falcon_mamba", "mamba", "mamba2", "xlstm")
_MAMBA_HYBRIDS = ("granitemoehybrid", "nemotron_h")


def check(config: RunConfig) -> list[str]:
    model, precision = config.model, config.precision
    if model.architecture not in (HUGGING_FACE, "llama3", "qwen3", "deepseek_v3"):
        raise Refusal(f"backend=transformers has no {model.family} models, which {model.name} is. Leave backend out.")
    for name in ("tp", "pp"):
        if getattr(config.parallelism, name) > 1:
            raise Refusal(
                f"backend=transformers has no parallelism.{name}. Use parallelism=fsdp, hsdp or ddp, "
                "with parallelism.ep for experts or parallelism.cp for long samples."
            )
    if found := differences(model):
        raise Refusal(f"transformers cannot express {model.name} exactly: {'; '.join(found)}. Leave backend out.")
    if model.n_moe_layers and (reason := why_experts_keep_their_code(config)):
        if config.parallelism.ep > 1:
            raise Refusal(f"parallelism.ep cannot spread the experts, since {reason}. Use parallelism=fsdp or hsdp.")
        if config.train.even_routing:
            raise Refusal(f"train.even_routing cannot reach the routers, since {reason}. Leave it out.")
    settings = model_settings(config)
    if precision.scaling == "mx":
        raise Refusal(f"backend=transformers has no precision={precision.name}. Use fp8 or fp8_rowwise.")
    if precision.scaling and (model.dim % 16 or (settings["model_type"] == "gpt2" and not config.lora.rank)):
        lacks = "a width that is a multiple of 16" if model.dim % 16 else "nn.Linear layers"
        raise Refusal(f"precision={precision.name} needs {lacks}, which {model.name} lacks. Use precision=bf16.")
    for name, value in config.backend.overrides.items():
        if name != AUX_WEIGHT or not model.n_moe_layers:
            raise Refusal(
                f"backend.overrides.{name} is not an option: backend=transformers has only {AUX_WEIGHT}, for a "
                "model with experts. Change the model itself in a copy of its config.json."
            )
        check_kind(f"backend.overrides.{name}", value, ["float"])
    if config.lora.rank and config.lora.targets == "attention" and not has_attention(settings):
        raise Refusal(f"{model.name} has no attention layers for lora.targets=attention. Use lora.targets=all.")
    check_class(config, settings)
    _check_causal(model.name, architectures.text_section(settings))
    return _notes(config, settings)


def native_options(config: RunConfig) -> dict[str, Any]:
    return keys.flatten(model_settings(config))


def model_settings(config: Config) -> Settings:
    """Returns the content of the `config.json` that the model is built from."""
    settings, stored = hf_config(config), architectures.stored_settings(config.model)
    if config.model.family != HUGGING_FACE:
        settings |= {name: stored[name] for name in ["initializer_range"] if name in stored}
        if (stored.get("pad_token_id") or 0) < config.model.vocab_size:  # the pad token's embedding is not trained
            settings["pad_token_id"] = stored.get("pad_token_id")
    architectures.text_section(settings).update(config.backend.overrides)
    return settings


def has_attention(settings: Settings) -> bool:
    """Returns whether any layer is attention. A Mamba hybrid that was cut to a few layers may have none left."""
    fields = architectures.text_section(settings)
    if fields.get("model_type") not in _MAMBA_HYBRIDS:
        return fields.get("model_type") not in _WITHOUT_ATTENTION
    kinds = fields.get("layers_block_type") or fields.get("layer_types") or fields.get("hybrid_override_pattern")
    return not kinds or not {"attention", "full_attention", "*"}.isdisjoint(kinds)


def _check_causal(name: str, fields: Settings) -> None:
    """Refuses a config that says its attention sees later tokens. The self-check finds any other such model."""
    for field, values in _SEES_AHEAD.items():
        if fields.get(field) in values:
            raise Refusal(
                f"{name}'s config has {field}={format_value(fields[field])}, so it would train while seeing "
                "its labels. Give model= a causal language model."
            )
    if _ENCODERS.search(kind := fields.get("model_type", "")) and not fields.get("is_decoder"):
        raise Refusal(
            f"{name} is a {kind} encoder, so it would train while seeing its labels. "
            "Give model= a causal language model."
        )


def _notes(config: RunConfig, settings: Settings) -> list[str]:
    model, precision, notes = config.model, config.precision, []
    if precision.scaling and precision.all_gather and config.world_size > 1 and not config.lora.rank:
        notes.append(f"transformers' weights are gathered in {precision.dtype}: precision.all_gather has no effect.")
    if not architectures.knows_layers(settings):
        count = "its parameters are counted in its weights files" if model.hf.parameters else "its parameters are exact"
        if model.family == HUGGING_FACE and not is_counted_exactly(model):
            count = "so are its parameters, since there are no plain weights of this shape to count"
        notes.append(
            f"The planner knows {settings['model_type']} models only roughly. Memory, FLOPs and speed are estimated "
            f"as for a Llama of its sizes; {count}. task=measure gives its real memory."
        )
    weight = architectures.text_section(architectures.stored_settings(model)).get(AUX_WEIGHT) or 0
    if weight > LARGE_AUX_WEIGHT and weight == config.backend.overrides.get(AUX_WEIGHT, model.moe.aux_loss):
        notes.append(
            f"{model.name}'s config weighs the experts' auxiliary loss by {weight}, so it may outweigh the "
            f"cross-entropy. model.moe.aux_loss={USUAL_AUX_WEIGHT} gives it a usual weight."
        )
    if settings["model_type"] == "dbrx" or (settings["model_type"] == "doge" and settings.get("is_moe")):
        notes.append(
            f"Primus does not recognise {model.name}'s routers. It neither balances its experts nor reports their load."
        )
    return notes
