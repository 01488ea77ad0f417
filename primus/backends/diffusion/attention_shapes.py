"""The two shapes of attention in a Wan block, at which the kernels are tried."""

from collections import Counter

import torch

from primus.config.schema import RunConfig
from primus.data.video.shapes import TEXT_TOKENS
from primus.kernels.attention_checks import Shapes, stated_shape


def attention_shapes(config: RunConfig, device: torch.device) -> Shapes:
    """Ulysses splits self-attention by heads, but a rank attends to the prompt with all heads of its own tokens."""
    to_video, heads = stated_shape(config), config.model.n_heads
    own_tokens = -(-to_video.queries // config.parallelism.cp)
    to_prompt = to_video._replace(heads=heads, kv_heads=heads, queries=own_tokens, keys=TEXT_TOKENS)
    return Counter([to_video, to_prompt] * config.model.n_layers)
