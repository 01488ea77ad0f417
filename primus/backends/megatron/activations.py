"""What a block keeps for the backward pass, in bytes for each token of a microbatch. Imports no torch."""

from typing import NamedTuple

from primus.backends.megatron import transformer_engine
from primus.backends.protocol import item_bytes
from primus.config.schema import RunConfig


class Footprint(NamedTuple):
    input: float
    attention: float
    """From the block's input to that of its feed-forward network."""
    feed_forward: float
    scratch: float
    """The gradients that are alive together in the backward pass."""

    @property
    def whole(self) -> float:
        return self.attention + self.feed_forward


def footprint(config: RunConfig, *, moe: bool) -> Footprint:
    """With sequence parallelism, tensor parallelism divides all of it."""
    model, share = config.model, item_bytes(config) / config.parallelism.tp
    experts = model.moe
    hidden = (experts.top_k + experts.n_shared) * experts.ffn_dim if moe else model.ffn_dim
    # The gate, the other half and their product; unfused, also the activation and a copy of the other half.
    feed_forward = hidden * (3 if config.train.compile else 5)
    if moe:  # each routed copy of a token, and its product before it is weighed
        feed_forward += experts.top_k * (model.dim + experts.ffn_dim * (not config.train.compile))
        feed_forward += 2 * experts.n_experts
    attention = 2 * norm_elements(config, model.dim) + _attention(config)
    scratch = 3 * hidden + (2 + 2 * experts.top_k * moe) * model.dim
    return Footprint(model.dim * share, attention * share, feed_forward * share, scratch * share)


def norm_elements(config: RunConfig, width: int) -> float:
    """Its input and its output. A CPU has no fused kernel, and keeps the unscaled output in float32 too."""
    item = item_bytes(config)
    return width * (1 + 2 * 4 / item if config.on_cpu else 2)


def _attention(config: RunConfig) -> float:
    model, mla = config.model, config.model.mla
    query, value = model.head_sizes
    queries, keys, output = model.n_heads * query, model.kv_heads * query, model.n_heads * value
    kept: float = queries + keys + model.kv_heads * value + output
    if model.has_latent_attention:
        kept += norm_elements(config, mla.q_rank + mla.kv_rank)
    elif model.family == "qwen3":
        kept += norm_elements(config, queries + keys) - (queries + keys)
    if not transformer_engine.is_wanted(config):
        kept += output  # PyTorch's attention has the batch first, and its output is copied to Megatron's order
    if config.kernels.attention == "sdpa_math" or (config.on_cpu and query != value):
        kept += model.n_heads * config.train.seq_len * 4 / item_bytes(config)
    return kept
