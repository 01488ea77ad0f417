"""Reads and changes the sizes in any `config.json` of `transformers`."""

import json
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.weights.layers.known import ANY_OTHER, ARCHITECTURES
from primus.weights.layers.shapes import EXPERT_COUNTS, Architecture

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
    "moe.n_experts": EXPERT_COUNTS,
    "moe.top_k": ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k", "moe_topk"),
    "moe.ffn_dim": ("moe_intermediate_size", "intermediate_size"),
    "moe.n_dense_layers": ("first_k_dense_replace", "num_dense_layers"),
}
"""Each key of `model`, and the names that architectures give it."""
_UNSET, _TIED = Model(), "tie_word_embeddings"
_LLAMA_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 11008}
"""The defaults of a Llama's config, which LLaVA's `text_config` leaves out."""
_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")
_DEPTHS = ("layers_block_type", "layer_types", "hybrid_override_pattern")
"""The fields whose length is Nemotron-H's depth, whatever its `num_hidden_layers` says."""
_NOT_BY_LAYER = ("_token_id", "architectures", "_limit")
"""The endings of lists that may happen to be as long as the model is deep."""
_LAYER_NUMBERS = ("full_attn_idxs", "mlp_only_layers", "moe_layers")
REQUIRED = ("dim", "n_layers", "vocab_size")
"""The sizes without which a model cannot be planned."""
# A private or an `_implementation` field can name a kernel on the Hub, which transformers would download and run.
_RUNTIME_FIELDS = re.compile(r"_(?!_float__).*|(attn|experts)_implementation|(torch_)?dtype|quantization_config")


def without_runtime_fields(settings: Settings) -> Settings:
    """Returns the settings without the fields that say how the files are stored, or which kernels ran."""
    kept = {name: value for name, value in settings.items() if not _RUNTIME_FIELDS.fullmatch(name)}
    return {name: without_runtime_fields(value) if isinstance(value, dict) else value for name, value in kept.items()}


def text_section(settings: Settings) -> Settings:
    """Returns the language model's fields. A model that also sees images keeps them under `text_config`."""
    return settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings


def architecture_of(settings: Settings) -> Architecture:
    return ARCHITECTURES.get(text_section(settings).get("model_type", ""), ANY_OTHER)


def language_fields(settings: Settings) -> Settings:
    """Returns the language model's fields as its class reads them: with its defaults, and without what it ignores."""
    architecture = architecture_of(settings)
    fields = architecture.defaults | text_section(settings)
    if text_section(settings) is not settings:
        fields = (_LLAMA_7B if fields.get("model_type") == "llama" else {}) | fields
        if settings.get(_TIED) or (_TIED in settings and _TIED not in text_section(settings)):  # the wrapper decides
            fields[_TIED] = settings[_TIED]
    return {name: value for name, value in fields.items() if name not in architecture.ignores}


def knows_layers(settings: Settings) -> bool:
    """Returns whether an entry of `ARCHITECTURES` describes the language model."""
    return architecture_of(settings) is not ANY_OTHER and not text_section(settings).get("add_cross_attention")


def has_plain_layers(settings: Settings) -> bool:
    """Returns whether the whole model is known, and has only ordinary attention, under the usual tensor names."""
    architecture = architecture_of(settings)
    return knows_layers(settings) and text_section(settings) is settings and architecture.mixer is Architecture().mixer


def biases_of(settings: Settings) -> set[str]:
    return architecture_of(settings).biases_in(language_fields(settings))


def stated_sizes(settings: Settings) -> dict[str, Any]:
    """Returns the sizes that a config states, by their keys in `model`. If layers differ, the largest counts."""
    fields, sizes = language_fields(settings), {}
    for key, names in SIZES.items():
        if (value := next((fields[name] for name in names if fields.get(name) is not None), None)) is not None:
            sizes[key] = max(value, key=lambda each: each or 0) if value and isinstance(value, list) else value
    if fields.get("model_type") == "nemotron_h":
        sizes |= next(({"n_layers": len(fields[name])} for name in _DEPTHS if fields.get(name)), {})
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
    if (architecture := architecture_of(settings)) is not ANY_OTHER:
        return architecture.learns_positions
    fields = text_section(settings)
    return "n_positions" in fields or not any(re.search("rope|rotary|alibi", name) for name in fields)


def stored_settings(model: Model) -> Settings:
    """Returns the `config.json` that a named model came with. It is empty for any other model."""
    return json.loads(model.hf.config or "{}")


def resized_settings(model: Model) -> Settings:
    """Returns `model.hf.config`, changed to the sizes that the other keys of `model` have."""
    settings = stored_settings(model)
    fields, before, changed = text_section(settings), sizes_of(settings), list[str]()
    architecture = architecture_of(settings)
    if model.n_layers != before["n_layers"]:
        keep_layers(settings, [index % before["n_layers"] for index in range(model.n_layers)])
        changed.append("n_layers")
    for key, names in SIZES.items():
        value = attrgetter(key)(model)
        if value != sizes_of(settings).get(key, attrgetter(key)(_UNSET)):
            read = [name for name in names if name not in architecture.ignores]
            if not read:
                raise Refusal(f"{model.name}'s architecture has no model.{key} to change. Leave it out.")
            fields[next((name for name in read if name in language_fields(settings)), read[0])] = value
            changed.append(key)
    if "tie_embeddings" in changed and _TIED in settings:  # a wrapper states it too
        settings[_TIED] = model.tie_embeddings
    for name in _SPECIAL_TOKENS if model.vocab_size < before["vocab_size"] else ():
        if (value := language_fields(settings).get(name)) is not None:
            last = model.vocab_size - 1
            fields[name] = [min(each, last) for each in value] if isinstance(value, list) else min(value, last)
    if changed:
        fields |= architecture.refit(language_fields(settings), model, changed)
    return settings


def keep_layers(settings: Settings, numbers: Sequence[int]) -> None:
    """Changes the settings in place, to describe a model that has the layers with those numbers, in that order."""
    fields, depth = text_section(settings), sizes_of(settings)["n_layers"]
    for name, value in fields.items():
        if name in _LAYER_NUMBERS and isinstance(value, list):
            fields[name] = [index for index, number in enumerate(numbers) if number in value]
        elif isinstance(value, list) and len(value) == depth and not name.endswith(_NOT_BY_LAYER):
            fields[name] = [value[number] for number in numbers]
        elif isinstance(value, str) and len(value) == depth and name.endswith("_pattern"):
            fields[name] = "".join(value[number] for number in numbers)
    if isinstance(stated := fields.get("per_layer_config"), dict) and stated:
        by_number = {int(number): own for number, own in stated.items()}
        kept = {str(index): by_number[number] for index, number in enumerate(numbers) if number in by_number}
        # A model that is cut before any such layer may still make its last layer one.
        is_refitted = architecture_of(settings).refit is not ANY_OTHER.refit
        fields["per_layer_config"] = stated if is_refitted and not kept else kept
    if (shared := fields.get("num_kv_shared_layers")) and len(numbers) < depth:  # they are the last layers
        fields["num_kv_shared_layers"] = sum(number >= depth - shared for number in numbers)
    names = SIZES["n_layers"]
    fields[next((name for name in names if name in fields), names[0])] = len(numbers)
