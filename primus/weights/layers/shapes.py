"""Builds the parts of a layer from the fields of a `config.json`, with the shapes that transformers gives them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from primus.config.schema.model import Model
from primus.weights.layers import Attention, Experts, Layer, Linear, Mlp, Network, Recurrence

Settings = dict[str, Any]
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


class Architecture(NamedTuple):
    """What the layers of one `model_type` are made of. The defaults describe a Llama without biases."""

    mixer: Callable[["Shapes", int], Attention | Recurrence | None] = lambda shapes, index: shapes.attention(index)
    """Returns the token mixer of the layer with that index."""
    feed_forward: Callable[["Shapes", int], list[Mlp | Experts]] = lambda shapes, index: [shapes.mlp()]
    """Returns the feed-forward parts of the layer with that index."""
    norms: int = 2
    qk_norm: Literal["head", "projection"] | None = None
    biases: tuple[str, ...] = ()
    """The biases that it always has, from among `qkv`, `out`, `mlp`, `router` and `norm`."""
    switches: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    """The config fields that add further biases when they are true, with those biases."""
    joins: tuple[str, ...] = ()
    """The projections that it holds as one matrix, from among `qkv` and `gate_up`."""
    is_gated: bool = True
    routes_in_float32: bool = False
    has_sinks: bool = False
    has_windows: bool = False
    """Whether its class reads `sliding_window`."""
    learns_positions: bool = False
    ignores: tuple[str, ...] = EXPERT_COUNTS
    """The size fields that its class does not read, though a config may state them."""
    defaults: Settings = {}  # noqa: RUF012
    """The defaults of its config class, for the fields that published configs leave out."""
    refit: Callable[[Settings, Model, Collection[str]], Settings] = lambda fields, model, changed: {}
    """Returns the fields that must follow, once the named keys of `model` have changed."""

    def biases_in(self, fields: Settings) -> set[str]:
        return {*self.biases, *(each for name, kinds in self.switches.items() if fields.get(name) for each in kinds)}


@dataclass(frozen=True)
class Shapes:
    """A model's sizes and the fields of its config, from which each method builds one kind of part."""

    model: Model
    fields: Settings
    architecture: Architecture

    def network(self) -> Network:
        model, kind, dim = self.model, self.architecture, self.model.dim
        norm, layers = dim * (1 + self.has_bias("norm")), dict[Layer, Layer]()
        each_layer = []
        for index in range(model.n_layers):
            parts = kind.feed_forward(self, index)
            mlps = tuple(part for part in parts if isinstance(part, Mlp))
            experts = next((part for part in parts if isinstance(part, Experts)), None)
            layer = Layer(kind.mixer(self, index), mlps, experts, kind.norms, norm)
            each_layer.append(layers.setdefault(layer, layer))  # equal layers share what they have cached
        positions = self.fields.get("max_position_embeddings") or self.fields.get("n_positions") or 0
        looked_up = (model.vocab_size * (not model.tie_embeddings) + positions * kind.learns_positions) * dim
        multiplied = model.vocab_size * dim + norm
        if width := self.fields.get("hidden_size_per_layer_input"):  # Gemma's embedding for each layer
            looked_up += self.fields.get("vocab_size_per_layer_input", model.vocab_size) * model.n_layers * width
            multiplied += (dim * model.n_layers + 1) * width
        return Network(tuple(each_layer), looked_up, multiplied, width or 0)

    def has_bias(self, where: str) -> bool:
        return where in self.architecture.biases_in(self.fields)

    def of_layer(self, name: str, index: int) -> Any:
        """Returns a layer's entry in a field that has one for each layer, or None if the config lacks that field."""
        entries = self.fields.get(name)
        return entries[index] if isinstance(entries, list | str) and index < len(entries) else None

    def window(self, index: int) -> int | None:
        """Returns the size of a layer's sliding window or chunks, or None if it attends to all earlier tokens."""
        fields, size = self.fields, self.fields.get("sliding_window")
        if (kind := self.of_layer("layer_types", index)) == "chunked_attention":
            size = fields.get("attention_chunk_size")
        elif kind:
            size = size if kind == "sliding_attention" else None
        elif isinstance(period := fields.get("sliding_window_pattern"), int) and period:
            size = size if (index + 1) % period else None
        elif not fields.get("use_sliding_window", True) or index < (fields.get("max_window_layers") or 0):
            size = None
        return size if self.architecture.has_windows and isinstance(size, int) and size > 0 else None

    def attention(self, index: int, *, size: int = 0, kv_heads: int = 0, is_gated: bool = False) -> Attention:
        """Builds grouped-query attention. If it `is_gated`, the queries' projection also computes the output's gate."""
        model, kind = self.model, self.architecture
        size, kv_heads = size or model.head_size, kv_heads or model.kv_heads
        queries, keys = model.n_heads * size, kv_heads * size
        widths = [queries + 2 * keys] if "qkv" in kind.joins else [queries * (1 + is_gated), keys, keys]
        inputs = (Linear(width, model.dim, self.has_bias("qkv")) for width in widths)
        qk_norm = kind.qk_norm if self.fields.get("use_qk_norm", True) else None
        return Attention(
            linears=(*inputs, Linear(model.dim, queries, self.has_bias("out"))),
            others={"head": 2 * size, "projection": queries + keys, None: 0}[qk_norm] + kind.has_sinks * model.n_heads,
            heads=model.n_heads,
            kv_heads=kv_heads,
            key=size,
            value=size,
            normed=(queries + keys) * bool(qk_norm),
            window=self.window(index),
            is_gated=is_gated,
            has_sinks=kind.has_sinks,
            caps_scores=bool(self.fields.get("attn_logit_softcapping")),
        )

    def latent_attention(self, index: int) -> Attention:
        """Builds DeepSeek's multi-head latent attention."""
        fields, dim, heads, has_bias = self.fields, self.model.dim, self.model.n_heads, self.has_bias("qkv")
        q_rank, kv_rank, rotary = fields["q_lora_rank"] or 0, fields["kv_lora_rank"], fields["qk_rope_head_dim"]
        plain, value = fields["qk_nope_head_dim"], fields["v_head_dim"]
        linears = (
            *([Linear(q_rank, dim, has_bias)] if q_rank else []),
            Linear(heads * (plain + rotary), q_rank or dim),
            Linear(kv_rank + rotary, dim, has_bias),
            Linear(heads * (plain + value), kv_rank),
            Linear(dim, heads * value, self.has_bias("out")),
        )
        sizes = {"heads": heads, "kv_heads": heads, "key": plain + rotary, "value": value, "normed": q_rank + kv_rank}
        return Attention(linears=linears, others=q_rank + kv_rank, is_latent=True, **sizes)

    def selecting_attention(self, index: int) -> Attention:
        """Builds latent attention over the tokens that an indexer selects. A layer may reuse an earlier selection."""
        fields, dim = self.fields, self.model.dim
        attention = replace(self.latent_attention(index), selects=fields["index_topk"])
        is_skipped = max(index + 1 - fields.get("index_skip_topk_offset", 2), 0) % (fields.get("index_topk_freq") or 1)
        stated = self.of_layer("indexer_types", index) or self.of_layer("index_topk_pattern", index)
        if stated in ("shared", "S") if stated else is_skipped:
            return attention
        heads, size = fields["index_n_heads"], fields["index_head_dim"]
        shapes = ((heads * size, fields["q_lora_rank"] or 0), (size, dim), (heads, dim))
        indexer = tuple(Linear(*shape, takes_adapter=False) for shape in shapes)  # no gradient reaches it
        others = attention.others + 2 * size
        return replace(
            attention, linears=indexer + attention.linears, others=others, index_heads=heads, index_size=size
        )

    def delta_rule(self, *, is_joined: bool = False) -> Recurrence:
        """Builds Qwen's gated DeltaNet. If it `is_joined`, it has two input projections, and not four."""
        fields, dim = self.fields, self.model.dim
        heads, key, value = (fields[f"linear_{name}"] for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
        channels = 2 * fields["linear_num_key_heads"] * key + heads * value
        widths = [channels + heads * value, 2 * heads] if is_joined else [channels, heads * value, heads, heads]
        linears = (*(Linear(width, dim) for width in widths), Linear(dim, heads * value))
        others = channels * fields["linear_conv_kernel_dim"] + 2 * heads + value
        sizes = {"channels": channels, "heads": heads, "key": key, "value": value}
        return Recurrence(kind="delta_rule", linears=linears, others=others, **sizes)

    def mamba(self, names: str, *, inner: int, adapts_output: bool = True) -> Recurrence:
        """Builds a Mamba 2 layer that is `inner` wide.

        `names` lists the fields for its heads, groups, state, kernel, convolution's bias and projections' bias.
        """
        heads, groups, state, kernel, conv_bias, has_bias = (self.fields[name] for name in names.split())
        dim, channels = self.model.dim, inner + 2 * groups * state
        linears = (Linear(inner + channels + heads, dim, has_bias), Linear(dim, inner, has_bias, adapts_output))
        others = channels * (kernel + conv_bias) + 3 * heads + inner
        sizes = {"channels": channels, "heads": heads, "key": state, "value": inner // heads}
        return Recurrence(kind="mamba", linears=linears, others=others, **sizes)

    def convolution(self) -> Recurrence:
        """Builds LFM2's gated short convolution."""
        dim, has_bias = self.model.dim, bool(self.fields.get("conv_bias"))
        linears = (Linear(3 * dim, dim, has_bias), Linear(dim, dim, has_bias))
        others = dim * (self.fields["conv_L_cache"] + has_bias)
        return Recurrence(kind="convolution", linears=linears, others=others, channels=dim)

    def mlp(self, hidden: int | None = None) -> Mlp:
        """Builds a feed-forward network, by default `model.ffn_dim` wide."""
        kind, dim, has_bias = self.architecture, self.model.dim, self.has_bias("mlp")
        hidden = self.model.ffn_dim if hidden is None else hidden
        widths = [2 * hidden] if "gate_up" in kind.joins else [hidden] * (1 + kind.is_gated)
        linears = (*(Linear(width, dim, has_bias) for width in widths), Linear(dim, hidden, has_bias))
        return Mlp(linears=linears, hidden=hidden, is_gated=kind.is_gated)

    def experts(self, *, latent: int | None = None) -> Experts:
        """Builds the routed experts and their router. With `latent`, tokens are projected to that width for them."""
        moe, dim, has_bias = self.model.moe, self.model.dim, self.has_bias("router")
        width, gemms = latent or dim, 1 + self.architecture.is_gated
        around = tuple(Linear(*shape, self.has_bias("mlp")) for shape in ((width, dim), (dim, width)) if latent)
        matrices = (Linear(gemms * moe.ffn_dim, width, has_bias), Linear(width, moe.ffn_dim, has_bias))
        router = moe.n_experts * (dim + has_bias)
        in_float32 = self.architecture.routes_in_float32
        return Experts(
            linears=around,
            others=router,
            routes_in_float32=in_float32,
            count=moe.n_experts,
            top_k=moe.top_k,
            matrices=matrices,
        )
