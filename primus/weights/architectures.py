"""Reads and changes the sizes in any `config.json` of `transformers`, and lists the architectures that Primus knows."""

import itertools
import json
import re
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from primus.config.schema.model import Model
from primus.errors import Refusal

Settings = dict[str, Any]
HUGGING_FACE = "hugging_face"
"""The family of a model that only its own `config.json` describes."""
SIZES = {
    "dim": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "n_layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "decoder_layers"),
    "n_heads": ("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads", "decoder_attention_heads"),
    "n_kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "ffn_dim": ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "decoder_ffn_dim", "dff"),
    "vocab_size": ("vocab_size",),
    "tie_embeddings": ("tie_word_embeddings",),
    "moe.n_experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "moe.top_k": ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k", "moe_topk"),
    "moe.ffn_dim": ("moe_intermediate_size", "intermediate_size"),
    "moe.n_dense_layers": ("first_k_dense_replace", "num_dense_layers"),
}
"""Each key of `model`, and the names that architectures give it."""
_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")
REQUIRED = ("dim", "n_layers", "vocab_size")
"""The sizes without which a model cannot be planned."""
# A private or an `_implementation` field can name a kernel on the Hub, which transformers would download and run.
_RUNTIME_FIELDS = re.compile(r"_(?!_float__).*|(attn|experts)_implementation|(torch_)?dtype|quantization_config")


class Architecture(NamedTuple):
    """What an architecture's block has, besides attention's four projections and an MLP."""

    norms: int = 2
    qk_norm: Literal["head", "projection"] | None = None
    biases: tuple[str, ...] = ()
    """The biases that it always has, from among `qkv`, `out`, `mlp`, `router` and `norm`."""
    switches: tuple[str, ...] = ()
    """The config fields that add further biases when they are true."""
    is_gated: bool = True
    has_sinks: bool = False
    learns_positions: bool = False
    ignores: tuple[str, ...] = SIZES["moe.n_experts"]
    """The size fields that its class does not read, though a config may state them."""
    defaults: Settings = {}  # noqa: RUF012
    """The defaults of its config class, for the fields that published configs leave out."""


_ATTENTION, _BOTH = ("attention_bias",), ("attention_bias", "mlp_bias")
_SWITCHED = {"attention_bias": ("qkv", "out"), "mlp_bias": ("mlp",)}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA_3 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_GEMMA_3 |= {"sliding_window": 4096, "sliding_window_pattern": 6}
KNOWN = {
    "llama": Architecture(switches=_BOTH),
    "mistral": Architecture(defaults={"num_key_value_heads": 8}),
    "mixtral": Architecture(ignores=("moe_intermediate_size",), defaults={"num_key_value_heads": 8}),
    "qwen2": Architecture(biases=("qkv",)),
    "qwen3": Architecture(qk_norm="head", switches=_ATTENTION, defaults={"head_dim": 128}),
    "qwen3_moe": Architecture(ignores=(), qk_norm="head", switches=_ATTENTION),
    "phi3": Architecture(),
    "granite": Architecture(switches=_BOTH),
    "smollm3": Architecture(switches=_BOTH, defaults={"tie_word_embeddings": True}),
    "olmo2": Architecture(qk_norm="projection", switches=_ATTENTION),
    "gemma": Architecture(switches=_ATTENTION, defaults=_GEMMA),
    "gemma2": Architecture(4, switches=_ATTENTION, defaults=_GEMMA | {"attn_logit_softcapping": 50.0}),
    "gemma3_text": Architecture(4, "head", switches=_ATTENTION, defaults=_GEMMA_3),
    "gpt_oss": Architecture(
        biases=("mlp", "router"),
        switches=_ATTENTION,
        has_sinks=True,
        ignores=("moe_intermediate_size",),
        defaults={"head_dim": 64, "attention_bias": True},
    ),
    "gpt2": Architecture(
        biases=("qkv", "out", "mlp", "norm"),
        is_gated=False,
        learns_positions=True,
        ignores=("intermediate_size", "num_key_value_heads", "head_dim", *SIZES["moe.n_experts"]),
        defaults={"tie_word_embeddings": True, "n_positions": 1024},
    ),
}
"""The architectures whose parameters Primus can count from their configs, by `model_type`."""
# Older files state `tie_word_embeddings` only if it is false.
_ANY_OTHER = Architecture(ignores=(), defaults={"tie_word_embeddings": True})


def without_runtime_fields(settings: Settings) -> Settings:
    """Returns the settings without the fields that say how the files are stored, or which kernels ran."""
    kept = {name: value for name, value in settings.items() if not _RUNTIME_FIELDS.fullmatch(name)}
    return {name: without_runtime_fields(value) if isinstance(value, dict) else value for name, value in kept.items()}


def text_section(settings: Settings) -> Settings:
    """Returns the language model's fields. A model that also sees images keeps them under `text_config`."""
    return settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings


def architecture_of(settings: Settings) -> Architecture:
    return KNOWN.get(text_section(settings).get("model_type", ""), _ANY_OTHER)


def language_fields(settings: Settings) -> Settings:
    """Returns the language model's fields as its class reads them: with its defaults, and without what it ignores."""
    architecture = architecture_of(settings)
    fields = architecture.defaults | text_section(settings)
    return {name: value for name, value in fields.items() if name not in architecture.ignores}


def is_known(settings: Settings) -> bool:
    """Returns whether an `Architecture` of `KNOWN` describes the whole model."""
    is_mixed = settings.get("mlp_only_layers") or settings.get("decoder_sparse_step", 1) != 1
    return settings.get("model_type") in KNOWN and not (is_mixed or settings.get("add_cross_attention"))


def biases_of(settings: Settings) -> set[str]:
    architecture, fields = architecture_of(settings), language_fields(settings)
    return {
        *architecture.biases,
        *(each for name in architecture.switches if fields.get(name) for each in _SWITCHED[name]),
    }


def stated_sizes(settings: Settings) -> dict[str, Any]:
    """Returns the sizes that a config states, by their keys in `model`. If layers differ, the largest counts."""
    fields, sizes = language_fields(settings), {}
    for key, names in SIZES.items():
        if (value := next((fields[name] for name in names if fields.get(name) is not None), None)) is not None:
            sizes[key] = max(value, key=lambda each: each or 0) if value and isinstance(value, list) else value
    return sizes if sizes.get("moe.n_experts") else {key: sizes[key] for key in sizes if not key.startswith("moe.")}


def sizes_of(settings: Settings) -> dict[str, Any]:
    """Returns the stated sizes, with the usual proportions for any that the config leaves out."""
    sizes = {key: value for key, value in stated_sizes(settings).items() if value}
    usual = {"n_heads": max(1, sizes["dim"] // 64), "ffn_dim": 4 * sizes["dim"], "tie_embeddings": False}
    return usual | sizes


def context_length(settings: Settings) -> int | None:
    fields = language_fields(settings)
    lengths = (fields.get(name) for name in ("max_position_embeddings", "n_positions", "max_seq_len"))
    return next((each for each in lengths if isinstance(each, int) and each > 0), None)


def position_limit(model: Model) -> int | None:
    """Returns the most tokens that a model with learnt positions can take, or None if it has no such limit."""
    settings = stored_settings(model)
    return context_length(settings) if model.family == HUGGING_FACE and has_position_table(settings) else None


def has_position_table(settings: Settings) -> bool:
    """Returns whether the model learns an embedding for each position, so that no sample can exceed its context."""
    if (architecture := architecture_of(settings)) is not _ANY_OTHER:
        return architecture.learns_positions
    fields = text_section(settings)
    return "n_positions" in fields or not any(re.search("rope|rotary|alibi", name) for name in fields)


def stored_settings(model: Model) -> Settings:
    """Returns the `config.json` that a named model came with. It is empty for any other model."""
    return json.loads(model.hf.config or "{}")


def resized_settings(model: Model) -> Settings:
    """Returns `model.hf.config`, changed to the sizes that the other keys of `model` have."""
    settings = stored_settings(model)
    fields, before = text_section(settings), sizes_of(settings)
    for key, names in SIZES.items():
        value = attrgetter(key)(model)
        if value != sizes_of(settings).get(key, attrgetter(key)(Model())):
            read = [name for name in names if name not in architecture_of(settings).ignores]
            if not read:
                raise Refusal(f"{model.name}'s architecture has no model.{key} to change. Leave it out.")
            fields[next((name for name in read if name in fields), read[0])] = value
    for name, value in fields.items():
        is_by_layer = isinstance(value, list) and len(value) == before["n_layers"] != model.n_layers
        if is_by_layer and not name.endswith(("_token_id", "architectures")):
            fields[name] = list(itertools.islice(itertools.cycle(value), model.n_layers))
        if name in _SPECIAL_TOKENS and model.vocab_size < before["vocab_size"] and value is not None:
            last = model.vocab_size - 1
            fields[name] = [min(each, last) for each in value] if isinstance(value, list) else min(value, last)
    if model.n_layers < before["n_layers"]:
        if isinstance(by_number := fields.get("per_layer_config"), dict):
            fields["per_layer_config"] = {key: by_number[key] for key in by_number if int(key) < model.n_layers}
        if fields.get("num_kv_shared_layers"):  # the layers that share keys and values are the last
            fields["num_kv_shared_layers"] = max(
                0, fields["num_kv_shared_layers"] - before["n_layers"] + model.n_layers
            )
    return settings
