"""Any causal language model of `transformers`, described by its own `config.json`."""

import functools
import json
from typing import Any, NamedTuple

from primus.config import keys
from primus.config.convert import format_value, updated
from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.families.decoder import Decoder
from primus.plugins import source_of
from primus.weights import architectures
from primus.weights.architectures import HUGGING_FACE, SIZES, resized_settings, stored_settings

_USED_KEYS = ("model.name", "model.family", "model.trust_remote_code", "model.hf.", *(f"model.{key}" for key in SIZES))
_USED_KEYS += ("model.moe.bias_rate", "model.moe.aux_")
_SHORT_WINDOW, _MAX_SMALL_LAYERS = 16, 8


class Counts(NamedTuple):
    """A model's parameters, by where they are."""

    outer: int
    """The parameters of the embeddings, the last norm and the output layer."""
    blocks: int
    idle: int
    """The part of `blocks` that is in the experts to which a token is not sent."""


class HuggingFace(Decoder):
    name = "hugging_face"
    architecture = HUGGING_FACE

    def unused_keys(self, model: Model) -> tuple[str, ...]:
        others = [key for key in keys.key_types() if key.startswith("model.") and not key.startswith(_USED_KEYS)]
        if not model.moe.n_experts:
            others.append("model.moe.")
        elif architectures.is_known(stored_settings(model)):  # every layer has experts
            others.append("model.ffn_dim")
        return (*self.foreign_keys, *others)

    def check(self, config: Config) -> None:
        model = config.model
        if not model.hf.config:
            raise Refusal(f"model.family={self.name} follows from a name. Use model=ORG/NAME or model=FOLDER.")
        if model.n_heads % model.kv_heads:
            self.check_attention(model)
        if (context := architectures.position_limit(model)) and config.train.seq_len > context:
            raise Refusal(
                f"{model.name} has positions for {context:,} tokens, and train.seq_len is {config.train.seq_len:,}. "
                f"Use train.seq_len={context} or less."
            )

    def other_differences(self, before: Model, now: Model) -> list[str]:
        old, new = stored_settings(before), stored_settings(now)
        changed = [name for name in old | new if old.get(name) != new.get(name) and name != "transformers_version"]
        return [
            f"its config's {name} was {format_value(old.get(name))}, now {format_value(new.get(name))}"
            for name in changed
        ]

    def check_degrees(self, config: Config) -> None:
        """Accepts any degrees. `backend=transformers` splits no model, and refuses them with its own message."""

    def check_sample_splits(self, config: Config) -> None:
        """Accepts any degrees. `backend=transformers` splits no sample, and refuses them with its own message."""

    def parameters(self, model: Model) -> int:
        return counts(model).outer + counts(model).blocks

    def active_parameters(self, model: Model) -> int:
        return counts(model).blocks - counts(model).idle + model.dim + model.vocab_size * model.dim

    def miniature(self, config: RunConfig, layout: Parallelism) -> dict[str, Any]:
        any_tokens = source_of(config).is_synthetic or config.data.tokenizer == "bytes"
        model = _with_short_windows(config.model)
        small = narrowed(shortened(model, min(512, model.vocab_size) if any_tokens else None))
        return {"model": small, "train.seq_len": min(64, config.train.seq_len)}


def is_counted_exactly(model: Model) -> bool:
    """Returns whether the architecture is known, or the parameters were counted in its files at these sizes."""
    settings = stored_settings(model)
    return architectures.is_known(settings) or bool(model.hf.parameters and resized_settings(model) == settings)


@functools.lru_cache(maxsize=64)
def counts(model: Model) -> Counts:
    """Counts a model's parameters.

    An unknown architecture is counted as a Llama, and whatever else its files hold is added to the blocks.
    """
    settings = resized_settings(model)
    kind, biases, dim = architectures.architecture_of(settings), architectures.biases_of(settings), model.dim
    queries, kv = model.n_heads * model.head_size, model.kv_heads * model.head_size
    norm = dim * (1 + ("norm" in biases))

    def mlp(hidden: int) -> int:
        return (2 + kind.is_gated) * dim * hidden + ("mlp" in biases) * ((1 + kind.is_gated) * hidden + dim)

    shared = 2 * dim * (queries + kv) + ("qkv" in biases) * (queries + 2 * kv) + ("out" in biases) * dim
    shared += kind.norms * norm + kind.has_sinks * model.n_heads
    shared += {"head": 2 * model.head_size, "projection": queries + kv, None: 0}[kind.qk_norm]
    expert, sparse = mlp(model.moe.ffn_dim), model.n_moe_layers
    blocks = model.n_layers * shared + (model.n_layers - sparse) * mlp(model.ffn_dim)
    blocks += sparse * model.moe.n_experts * (expert + dim + ("router" in biases))
    positions = (architectures.context_length(settings) or 0) * kind.learns_positions
    outer = ((2 - model.tie_embeddings) * model.vocab_size + positions) * dim + norm
    if model.hf.parameters and is_counted_exactly(model):
        outer = min(outer, model.hf.parameters)
        blocks = model.hf.parameters - outer
    return Counts(outer, blocks, min(blocks, sparse * max(0, model.moe.n_experts - model.moe.top_k) * expert))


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
    sizes = {
        "n_layers": min(model.n_layers, max(2, fewest_layers(model))),
        "vocab_size": vocab_size or model.vocab_size,
    }
    return updated(model, {"hf.config": json.dumps(settings), "hf.parameters": None} | sizes)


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
    return updated(model, sizes | {"ffn_dim": width} | ({"moe.ffn_dim": width} if model.moe.n_experts else {}))


def fewest_layers(model: Model) -> int:
    """Returns how many of the model's first layers it takes to include one of each kind."""
    fields = architectures.language_fields(resized_settings(model)) if model.family == HUGGING_FACE else {}
    by_layer = [each for each in fields.values() if isinstance(each, list) and len(each) == model.n_layers]
    kinds = list(zip(*by_layer, strict=True))
    periods = [value for name, value in fields.items() if name.endswith(("_pattern", "_interval", "_period"))]
    needed = [*(kinds.index(kind) + 1 for kind in kinds), *(each for each in periods if isinstance(each, int))]
    return min(model.n_layers, max(model.moe.n_dense_layers + 1, min(max(needed, default=0), _MAX_SMALL_LAYERS)))
