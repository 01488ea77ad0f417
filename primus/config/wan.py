"""The sizes of one Wan transformer's parts. The planner and the backend's memory model both count with them."""

from primus.config.schema.model import Model
from primus.config.schema.training import Lora
from primus.data.video.shapes import PATCH, TEXT_TOKENS


def block_linears(model: Model) -> int:
    """Self-attention's four matrices, cross-attention's four, and the feed-forward network's two."""
    return 8 * model.dim**2 + 2 * model.dim * model.ffn_dim


def block_parameters(model: Model) -> int:
    biases, norms, modulation = 9 * model.dim + model.ffn_dim, 6 * model.dim, 6 * model.dim
    return block_linears(model) + biases + norms + modulation


def block_adapters(model: Model, lora: Lora) -> int:
    return lora.rank * (16 * model.dim + (2 * (model.dim + model.ffn_dim) if lora.targets == "all" else 0))


def outer_parameters(model: Model) -> int:
    """The embeddings of patches, time and text, and the output layer."""
    dim, video = model.dim, model.video
    patch = video.latent_channels * PATCH**2
    layers = [(patch, dim), (video.freq_dim, dim), (dim, dim), (dim, 6 * dim), (video.text_dim, dim), (dim, dim)]
    return sum((inputs + 1) * outputs for inputs, outputs in [*layers, (dim, patch)]) + 2 * dim


def parameters(model: Model) -> int:
    return model.n_layers * block_parameters(model) + outer_parameters(model)


def forward_flops(model: Model, tokens: int) -> tuple[int, int]:
    """Of one sample's linear layers, and of its attention."""
    dim, video = model.dim, model.video
    per_token = model.n_layers * (block_linears(model) - 2 * dim**2) + 2 * dim * video.latent_channels * PATCH**2
    per_text_token = model.n_layers * 2 * dim**2 + dim * (video.text_dim + dim)
    matmul = tokens * per_token + TEXT_TOKENS * per_text_token + dim * (video.freq_dim + 7 * dim)
    return 2 * matmul, 4 * model.n_layers * tokens * (tokens + TEXT_TOKENS) * dim
