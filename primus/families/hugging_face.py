"""Any causal language model of `transformers`, described by its own `config.json`."""

import functools
import json
import math
from typing import Any

from primus.config import keys
from primus.config.convert import format_value, updated
from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.families.decoder import Decoder
from primus.families.network import network_of
from primus.plugins import source_of
from primus.weights import architectures
from primus.weights.architectures import HUGGING_FACE, SIZES, Settings, resized_settings, stored_settings
from primus.weights.context import takes_yarn

_USED_KEYS = ("model.name", "model.family", "model.trust_remote_code", "model.hf.", *(f"model.{key}" for key in SIZES))
_USED_KEYS += ("model.moe.bias_rate", "model.moe.aux_", "model.context_len")
_SHORT_WINDOW, _MAX_SMALL_LAYERS = 16, 8
_FEW_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_num_heads": 4, "n_groups": 2}
"""The most heads that a miniature's recurrent layers have."""
_OTHER_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size")


class HuggingFace(Decoder):
    name = "hugging_face"
    architecture = HUGGING_FACE

    def unused_keys(self, model: Model) -> tuple[str, ...]:
        others = [key for key in keys.key_types() if key.startswith("model.") and not key.startswith(_USED_KEYS)]
        if takes_yarn(stored_settings(model)):
            others = [key for key in others if key not in ("model.rope_scaling", "model.rope_original_len")]
        others += _sizes_without_effect(model) if model.moe.n_experts else ["model.moe."]
        return (*self.foreign_keys, *others)

    def check(self, config: Config) -> None:
        model = config.model
        if not model.hf.config:
            raise Refusal(f"model.family={self.name} follows from a name. Use model=ORG/NAME or model=FOLDER.")
        super().check(config)
        if model.n_moe_layers:
            _check_groups(model)
        if (context := architectures.position_limit(model)) and config.train.seq_len > context:
            raise Refusal(
                f"{model.name} has positions for {context:,} tokens, and train.seq_len is {config.train.seq_len:,}. "
                f"Use train.seq_len={context} or less."
            )

    def check_attention(self, model: Model) -> None:
        """Checks only that the key-value heads divide the others, since any class has its own rules for the rest."""
        if model.n_heads % model.kv_heads:
            super().check_attention(model)

    def other_differences(self, before: Model, now: Model) -> list[str]:
        old, new = _without_ties(before), _without_ties(now)
        changed = [name for name in old | new if old.get(name) != new.get(name) and name != "transformers_version"]
        return [
            f"its config's {name} was {format_value(old.get(name))}, now {format_value(new.get(name))}"
            for name in changed
        ]

    def check_degrees(self, config: Config) -> None:
        """Accepts any degrees. `backend=transformers` splits no model, and refuses them with its own message."""

    def check_sample_splits(self, config: Config) -> None:
        """Accepts any degrees. `check_context_parallelism` checks that a sample divides among the ranks of `cp`."""

    def parameters(self, model: Model) -> int:
        return network_of(model).parameters

    def active_parameters(self, model: Model) -> int:
        return network_of(model).active

    def expert_layers(self, model: Model) -> int:
        return network_of(model).expert_layers if model.hf.config else super().expert_layers(model)

    def trained_linears(self, config: Config) -> list[tuple[int, int]]:
        only_attention, layers = (
            config.lora.rank and config.lora.targets == "attention",
            network_of(config.model).layers,
        )
        linears = (each for layer in layers for each in (layer.attention_linears if only_attention else layer.linears))
        return [(each.rows, each.columns) for each in linears if each.takes_adapter or not config.lora.rank]

    def _flops_per_token(self, config: Config, span: float, scored: float = 1) -> float:
        return super()._flops_per_token(config, 0, scored) + network_of(config.model).mixing_flops(span)

    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        any_tokens = source_of(config).is_synthetic or config.data.tokenizer == "bytes"
        model = _with_short_windows(config.model)
        small = narrowed(shortened(model, min(512, model.vocab_size) if any_tokens else None))
        return {"model": small, "train.seq_len": min(64, config.train.seq_len)}


def _check_groups(model: Model) -> None:
    """Refuses a number of experts that does not divide into the groups which the routers choose among."""
    moe, fields = model.moe, architectures.language_fields(stored_settings(model))
    groups, chosen = (each if isinstance(each := fields.get(name), int) else 0 for name in ("n_group", "topk_group"))
    is_grouped = 0 < chosen < groups
    if is_grouped and (moe.n_experts % groups or moe.n_experts < 2 * groups):
        raise Refusal(
            f"{model.name} routes within {groups} equal groups of two or more experts, and has {moe.n_experts}. "
            f"Use a multiple of {groups} for model.moe.n_experts, from {2 * groups} up."
        )


def _without_ties(model: Model) -> Settings:
    """Returns the model's config without what `model.tie_embeddings` says, which may be stated in several ways."""
    settings = stored_settings(model)
    for section in (settings, architectures.text_section(settings)):
        section.pop("tie_word_embeddings", None)
    return settings


@functools.lru_cache(maxsize=64)
def _sizes_without_effect(model: Model) -> tuple[str, ...]:
    """Returns the size keys that a known architecture has no part for, such as that of an MLP that it lacks."""
    if not architectures.knows_layers(stored_settings(model)):
        return ()
    others = {"ffn_dim": 3 * model.ffn_dim + 1024, "moe.n_dense_layers": int(not model.moe.n_dense_layers)}
    unused = [key for key, value in others.items() if network_of(updated(model, {key: value})) == network_of(model)]
    return tuple(f"model.{key}" for key in unused)


def _with_short_windows(model: Model) -> Model:
    """Returns the model with attention windows that are shorter than a rehearsal's samples."""
    settings = stored_settings(model)
    fields, stated = architectures.text_section(settings), architectures.language_fields(settings)
    fields |= {name: _SHORT_WINDOW for name in ("sliding_window", "attention_chunk_size") if stated.get(name)}
    return updated(model, {"hf.config": json.dumps(settings)})


def shortened(model: Model, vocab_size: int | None) -> Model:
    """Returns the model with the fewest layers that include one of each kind."""
    settings = resized_settings(model)
    for tower in (settings[name] for name in ("vision_config", "audio_config") if settings.get(name)):
        tower["depth" if "depth" in tower else "num_hidden_layers"] = 1  # text never passes through it
    whole = updated(model, {"hf.config": json.dumps(settings), "hf.parameters": None})
    short = _one_of_each_kind(whole) or updated(whole, {"n_layers": min(model.n_layers, max(2, fewest_layers(model)))})
    return updated(short, {"vocab_size": vocab_size or model.vocab_size})


def _one_of_each_kind(model: Model) -> Model | None:
    """Returns the model with only the first layer of each kind, or None if its config cannot express that."""
    settings, network = stored_settings(model), network_of(model)
    if not architectures.knows_layers(settings) or len(network.kinds) < 2:
        return None
    numbers = [network.layers.index(layer) for layer in network.kinds]
    architectures.keep_layers(settings, numbers)
    dense = sum(number < model.moe.n_dense_layers for number in numbers)
    short = updated(model, {"hf.config": json.dumps(settings), "n_layers": len(numbers), "moe.n_dense_layers": dense})
    return short if network_of(short).layers == tuple(network.kinds) else None


def narrowed(model: Model) -> Model:
    """Returns the model with fewer heads and narrower layers.

    A head keeps its size, since the rotary settings depend on it. The number of experts stays, since their groups do.
    """
    heads = min(model.n_heads, 4)
    sizes: dict[str, Any] = {"n_heads": heads, "dim": model.dim * heads // model.n_heads}
    if model.head_dim:
        sizes["dim"] = min(model.dim, heads * model.head_dim)
    if model.n_kv_heads:
        sizes["n_kv_heads"] = heads if model.kv_heads == model.n_heads else 1 if heads % 2 else heads // 2
    width = min(64, model.moe.ffn_dim) if model.moe.n_experts else min(256, model.ffn_dim)
    sizes |= {"ffn_dim": width} | ({"moe.ffn_dim": width} if model.moe.n_experts else {})
    if architectures.knows_layers(settings := stored_settings(model)):
        fields, stated = architectures.text_section(settings), architectures.language_fields(settings)
        fields |= {name: math.gcd(stated[name], most) for name, most in _FEW_HEADS.items() if stated.get(name)}
        fields |= {name: min(stated[name], 64) for name in _OTHER_WIDTHS if stated.get(name)}
        sizes |= {"hf.config": json.dumps(settings)} | ({"dim": min(sizes["dim"], 256)} if model.head_dim else {})
    return updated(model, sizes)


def fewest_layers(model: Model) -> int:
    """Returns how many of the model's first layers it takes to include one of each kind, as far as a few layers can."""
    network = network_of(model)
    needed = [network.layers.index(layer) + 1 for layer in network.kinds]
    if model.family == HUGGING_FACE:  # layers may also differ in what has no parameters, such as a rotary embedding
        fields = architectures.language_fields(resized_settings(model))
        by_layer = [each for each in fields.values() if isinstance(each, list) and len(each) == model.n_layers]
        kinds = list(zip(*by_layer, strict=True))
        periods = [value for name, value in fields.items() if name.endswith(("_pattern", "_interval", "_period"))]
        needed += [*(kinds.index(kind) + 1 for kind in kinds), *(each for each in periods if isinstance(each, int))]
    return min(model.n_layers, max(model.moe.n_dense_layers + 1, min(max(needed), _MAX_SMALL_LAYERS)))
