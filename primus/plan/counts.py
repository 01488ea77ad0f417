"""Parameters and FLOPs, from the model's shape alone."""

from dataclasses import dataclass

from primus.config import wan
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.data.video.shapes import tokens_in


@dataclass(frozen=True)
class Block:
    """The parameters of one transformer block."""

    attention: int
    norms: int
    feed_forward: int
    """A dense network, or the router and the shared experts."""
    experts: int = 0

    @property
    def total(self) -> int:
        return self.attention + self.norms + self.feed_forward + self.experts


def block(model: Model, *, moe: bool) -> Block:
    dim, heads, norms = model.dim, model.n_heads, 2 * model.dim
    if model.has_latent_attention:
        mla = model.mla
        queries = heads * (mla.nope_head_dim + mla.rope_head_dim)
        attention = (
            (mla.q_rank * (dim + queries) if mla.q_rank else dim * queries)
            + dim * (mla.kv_rank + mla.rope_head_dim)
            + mla.kv_rank * heads * (mla.nope_head_dim + mla.v_head_dim)
            + heads * mla.v_head_dim * dim
        )
        norms += mla.q_rank + mla.kv_rank
    else:
        attention = 2 * dim * model.head_size * (heads + model.kv_heads)
        norms += 2 * model.head_size if model.family == "qwen3" else 0
    if not moe:
        return Block(attention, norms, 3 * dim * model.ffn_dim)
    expert = 3 * dim * model.moe.ffn_dim
    router = dim * model.moe.n_experts
    return Block(attention, norms, router + model.moe.n_shared * expert, model.moe.n_experts * expert)


def _blocks(model: Model) -> int:
    dense_layers = model.n_layers - model.n_moe_layers
    return dense_layers * block(model, moe=False).total + model.n_moe_layers * block(model, moe=True).total


def parameters(model: Model) -> int:
    if model.is_video:
        return len(model.video.transformers) * wan.parameters(model)
    return _blocks(model) + model.dim + (1 if model.tie_embeddings else 2) * model.vocab_size * model.dim


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward, by TorchTitan's convention: no discount for causality, nothing for recomputation.

    A tied output layer counts, since its multiplication is done. TorchTitan 0.2.2 leaves it out.
    """
    idle_experts = model.n_moe_layers * (model.moe.n_experts - model.moe.top_k) * 3 * model.dim * model.moe.ffn_dim
    active = _blocks(model) - idle_experts + model.dim + model.vocab_size * model.dim
    return 6 * active + 6 * model.n_layers * model.n_heads * sum(model.head_sizes) * seq_len


def video_flops(config: RunConfig, latent: tuple[int, ...]) -> int:
    """Of one sample, forward and backward, by the same convention. LoRA takes no gradients of frozen weights."""
    matmul, attention = wan.forward_flops(config.model, tokens_in(latent))
    return (2 if config.lora.rank else 3) * matmul + 3 * attention
