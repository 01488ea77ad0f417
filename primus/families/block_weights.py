"""Lists the weights of a decoder's block, which may be dense or have experts, with GQA or latent attention."""

import functools
from typing import Literal, NamedTuple

from primus.config.schema.model import Model


class Weight(NamedTuple):
    """One tensor-parallel rank's part of a parameter. FSDP shards its rows."""

    rows: int
    columns: int = 1
    role: Literal["linear", "experts", "other"] = "other"
    """What the weight belongs to. Only a `linear` weight is converted to FP8 on every device."""
    is_split: bool = False
    """Whether tensor parallelism splits it. Norms, routers and latent attention's down projections stay whole."""

    @property
    def size(self) -> int:
        return self.rows * self.columns


@functools.lru_cache(maxsize=256)
def block_weights(model: Model, tp: int = 1, *, moe: bool) -> tuple[Weight, ...]:
    """Returns a block's weights: attention, two norms, and a dense MLP or else the router and shared experts.

    Routed experts are left out.
    """
    dim, hidden = model.dim, (model.moe.n_shared * model.moe.ffn_dim if moe else model.ffn_dim) // tp
    weights = [*attention_weights(model, tp), Weight(dim), Weight(dim)]
    if moe:
        weights.append(Weight(model.moe.n_experts, dim))
    if hidden:
        weights += [_split(hidden, dim), _split(hidden, dim), _split(dim, hidden)]
    return tuple(weights)


@functools.lru_cache(maxsize=256)
def attention_weights(model: Model, tp: int = 1) -> tuple[Weight, ...]:
    """Returns the weights of a block's attention, in the order in which they are used."""
    dim, heads = model.dim, model.n_heads // tp
    if not model.has_latent_attention:
        queries, keys = heads * model.head_size, model.kv_heads // tp * model.head_size
        norms = (Weight(model.head_size),) * 2 if model.architecture == "qwen3" else ()
        return (_split(queries, dim), _split(keys, dim), _split(keys, dim), *norms, _split(dim, queries))
    mla = model.mla
    return (
        *((Weight(mla.q_rank, dim, "linear"), Weight(mla.q_rank)) if mla.q_rank else ()),
        _split(heads * (mla.nope_head_dim + mla.rope_head_dim), mla.q_rank or dim),
        Weight(mla.kv_rank + mla.rope_head_dim, dim, "linear"),
        Weight(mla.kv_rank),
        _split(heads * (mla.nope_head_dim + mla.v_head_dim), mla.kv_rank),
        _split(dim, heads * mla.v_head_dim),
    )


def expert_parameters(model: Model) -> int:
    """Returns the parameters of one routed expert: its gate, up and down projections."""
    return 3 * model.dim * model.moe.ffn_dim


def _split(outputs: int, inputs: int) -> Weight:
    return Weight(outputs, inputs, "linear", is_split=True)
