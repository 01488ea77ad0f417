"""Parameters and FLOPs, from the model's shape alone."""

from primus.config import wan
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.data.video.shapes import tokens_in
from primus.families.blocks import block_weights, expert_parameters


def _blocks(model: Model, experts: int) -> int:
    """The parameters of all blocks, with that many routed experts in each that has any."""
    dense, sparse = (sum(weight.size for weight in block_weights(model, moe=moe)) for moe in (False, True))
    sparse += experts * expert_parameters(model)
    return (model.n_layers - model.n_moe_layers) * dense + model.n_moe_layers * sparse


def parameters(model: Model) -> int:
    if model.is_video:
        return len(model.video.transformers) * wan.parameters(model)
    tables = 1 if model.tie_embeddings else 2
    return _blocks(model, model.moe.n_experts) + model.dim + tables * model.vocab_size * model.dim


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward, by TorchTitan's convention: no discount for causality, nothing for recomputation.

    A tied output layer counts, since its multiplication is done. TorchTitan 0.2.2 leaves it out.
    """
    active = _blocks(model, model.moe.top_k) + model.dim + model.vocab_size * model.dim
    return 6 * active + 6 * model.n_layers * model.n_heads * sum(model.head_sizes) * seq_len


def video_flops(config: RunConfig, latent: tuple[int, ...]) -> int:
    """Of one sample, forward and backward, by the same convention. LoRA takes no gradients of frozen weights."""
    matmul, attention = wan.forward_flops(config.model, tokens_in(latent))
    return (2 if config.lora.rank else 3) * matmul + 3 * attention
